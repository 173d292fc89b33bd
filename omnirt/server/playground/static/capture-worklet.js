// On the audio thread: turns the microphone, at whatever rate, into 40 ms frames at the wire's rate.

import { RATE } from "./pcm.js";
import { Resampler } from "./resampler.js";

class Capture extends AudioWorkletProcessor {
  #resampler = new Resampler(sampleRate, RATE);
  #frame = new Float32Array(RATE / 25);
  #filled = 0;

  #collect = (sample) => {
    this.#frame[this.#filled++] = sample;
    if (this.#filled < this.#frame.length) return;
    this.port.postMessage(this.#frame);
    this.#filled = 0;
  };

  process([[samples]]) {
    if (samples) this.#resampler.push(samples, this.#collect);
    return true;
  }
}

registerProcessor("capture", Capture);
