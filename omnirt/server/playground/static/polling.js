// Polls the server while the page is visible.

/** `task` resolves to the milliseconds until its next run. The returned function runs it at once. */
export function poll(task) {
  let timer;
  let last = Promise.resolve();
  const now = () => (last = last.then(turn)); // One at a time, so that an old answer never follows a newer one.

  async function turn() {
    clearTimeout(timer);
    const pause = await task();
    timer = setTimeout(() => document.hidden || now(), pause);
  }

  document.addEventListener("visibilitychange", () => document.hidden || now());
  return now;
}
