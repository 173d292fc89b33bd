// Plays one reply's chunks back to back, and counts played samples and underruns.

const REPORT_EVERY = 512; // Samples.

export class PlaybackQueue {
  #report;
  #pieces = [];
  #progress = null;
  #complete = false;
  #waited = 0;
  #reported = 0;

  /** `report` is given `{clip, played, gaps, silent, ended}`, in which `played` and `silent` count samples. */
  constructor(report) {
    this.#report = report;
  }

  receive({ type, clip, samples }) {
    if (type === "samples") {
      this.#pieces.push(samples);
    } else if (type === "finish") {
      this.#complete = true;
    } else {
      this.#progress = type === "begin" ? { clip, played: 0, gaps: 0, silent: 0, ended: false } : null;
      this.#pieces = [];
      this.#complete = false;
      this.#waited = this.#reported = 0;
    }
  }

  fill(output) {
    output.fill(0);
    const progress = this.#progress;
    if (!progress) return;
    let filled = 0;
    while (filled < output.length && this.#pieces.length) {
      const part = this.#pieces[0].subarray(0, output.length - filled);
      output.set(part, filled);
      filled += part.length;
      this.#pieces[0] = this.#pieces[0].subarray(part.length);
      if (!this.#pieces[0].length) this.#pieces.shift();
    }
    // Silence is a gap only once more audio has followed it.
    if (filled && this.#waited) {
      progress.gaps += 1;
      progress.silent += this.#waited;
      this.#waited = 0;
    }
    progress.played += filled;
    if (progress.played) this.#waited += output.length - filled;
    progress.ended = this.#complete && !this.#pieces.length;
    if (progress.ended) this.#progress = null;
    if (progress.ended || progress.played - this.#reported >= (this.#pieces.length ? REPORT_EVERY : 1)) {
      this.#reported = progress.played;
      this.#report({ ...progress });
    }
  }
}
