// On the audio thread, where a busy page cannot interrupt the audio.

import { PlaybackQueue } from "./playback-queue.js";

class Playback extends AudioWorkletProcessor {
  #queue = new PlaybackQueue((progress) => this.port.postMessage(progress));

  constructor() {
    super();
    this.port.onmessage = ({ data }) => this.#queue.receive(data);
  }

  process(inputs, [[output]]) {
    this.#queue.fill(output);
    return true;
  }
}

registerProcessor("playback", Playback);
