// Changes a stream's sample rate with a windowed sinc filter, so that nothing above the new limit folds into speech.

const ZERO_CROSSINGS = 12;
const STEPS = 256; // Filter values for each input sample; the nearest is used.

export class Resampler {
  #stride;
  #reach;
  #filter;
  #held;
  #position;

  constructor(from, to) {
    const cutoff = 0.9 * Math.min(1, to / from);
    this.#stride = from / to;
    this.#reach = Math.ceil(ZERO_CROSSINGS / cutoff);
    this.#filter = Float32Array.from({ length: this.#reach * STEPS + 1 }, (_, step) => {
      const distance = step / STEPS;
      const sinc = step ? Math.sin(Math.PI * cutoff * distance) / (Math.PI * distance) : cutoff;
      return sinc * (0.5 + 0.5 * Math.cos((Math.PI * distance) / this.#reach));
    });
    this.#held = new Array(this.#reach).fill(0);
    this.#position = this.#reach;
  }

  /** Calls `emit` with each output sample that `input` completes. */
  push(input, emit) {
    for (const sample of input) this.#held.push(sample);
    for (; this.#position + this.#reach < this.#held.length; this.#position += this.#stride) {
      let sum = 0;
      for (let i = Math.ceil(this.#position - this.#reach); i <= this.#position + this.#reach; i++) {
        sum += this.#held[i] * this.#filter[Math.round(Math.abs(i - this.#position) * STEPS)];
      }
      emit(sum);
    }
    const spent = Math.floor(this.#position - this.#reach);
    this.#held.splice(0, spent);
    this.#position -= spent;
  }
}
