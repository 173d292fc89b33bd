// Plays one reply at a time, and knows how much of it has been played.

import { RATE } from "./pcm.js";
import { PlaybackQueue } from "./playback-queue.js";

const milliseconds = (samples) => Math.floor((1000 * samples) / RATE);

export class Speaker {
  #context;
  #opening;
  #node;
  #post;
  #clips = 0;
  #progress = null;
  #onEnded;

  /** Call it on a click or a key press: browsers start audio at no other time. */
  async open() {
    this.#context ??= new AudioContext({ sampleRate: RATE });
    this.#context.resume();
    try {
      await (this.#opening ??= this.#connect());
    } catch (error) {
      this.#opening = null;
      throw new Error(`Sound could not be started: ${error.message}`);
    }
  }

  async #connect() {
    if (this.#context.audioWorklet) {
      await this.#context.audioWorklet.addModule(new URL("playback-worklet.js", import.meta.url));
      this.#node = new AudioWorkletNode(this.#context, "playback", { numberOfInputs: 0, outputChannelCount: [1] });
      this.#node.port.onmessage = ({ data }) => this.#advance(data);
      this.#post = (message) => this.#node.port.postMessage(message);
    } else {
      // A page on plain http has no worklets, so the same queue runs on the page's thread.
      const queue = new PlaybackQueue((progress) => this.#advance(progress));
      this.#node = this.#context.createScriptProcessor(2048, 0, 1);
      this.#node.onaudioprocess = ({ outputBuffer }) => queue.fill(outputBuffer.getChannelData(0));
      this.#post = (message) => queue.receive(message);
    }
    this.#node.connect(this.#context.destination);
  }

  get playing() {
    return this.#progress !== null;
  }

  /** `onEnded` is given what `stop` returns, if the reply plays to its end. */
  begin(onEnded) {
    this.#onEnded = onEnded;
    this.#progress = { clip: ++this.#clips, played: 0, gaps: 0, silent: 0 };
    this.#post({ type: "begin", clip: this.#clips });
  }

  append(samples) {
    this.#post({ type: "samples", samples });
  }

  /** No more samples will come. */
  finish() {
    this.#post({ type: "finish" });
  }

  stop() {
    const { played, gaps, silent } = this.#progress;
    this.#progress = null;
    this.#post({ type: "stop" });
    return { playedMs: milliseconds(played), gaps, silentMs: milliseconds(silent) };
  }

  #advance(progress) {
    if (progress.clip !== this.#progress?.clip) return;
    this.#progress = progress;
    if (progress.ended) this.#onEnded(this.stop());
  }
}
