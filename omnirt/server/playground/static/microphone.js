// The microphone, as a stream of frames.

const CAUSES = {
  NotAllowedError: "The microphone is blocked. Allow it in this site's settings and press Talk again, or type instead.",
  NotFoundError: "No microphone was found. Connect one and press Talk again, or type instead.",
  NotReadableError: "The microphone could not be opened. Another program may be using it.",
};

/** Resolves to a function that closes it. `onLost` is called if it is unplugged or its permission is withdrawn. */
export async function openMicrophone(onFrame, onLost) {
  // At the device's own rate, since Firefox connects a microphone to no other.
  const context = new AudioContext();
  let stream, capture;

  function close() {
    if (capture) capture.port.onmessage = null;
    stream?.getTracks().forEach((track) => track.stop());
    context.close();
  }

  try {
    await context.audioWorklet.addModule(new URL("capture-worklet.js", import.meta.url));
    // Without echo cancellation, a reply from the loudspeaker would interrupt itself.
    const audio = { echoCancellation: true, noiseSuppression: true, autoGainControl: true, channelCount: 1 };
    stream = await navigator.mediaDevices.getUserMedia({ audio });
    stream.getAudioTracks()[0].onended = onLost;
    capture = new AudioWorkletNode(context, "capture", { channelCount: 1, channelCountMode: "explicit" });
    capture.port.onmessage = ({ data }) => onFrame(data);
    // Its output is silent, but a browser need not run a node that leads nowhere.
    context.createMediaStreamSource(stream).connect(capture).connect(context.destination);
    context.resume();
    return close;
  } catch (error) {
    close();
    throw new Error(CAUSES[error.name] ?? `The microphone could not be opened: ${error.message}`);
  }
}
