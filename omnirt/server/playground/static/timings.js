// A turn's latency by stage.

import { element } from "./dom.js";

const STAGES = new Map([
  ["asr", { label: "Hearing", colour: 0 }],
  ["llm", { label: "Thinking", colour: 1 }],
  ["tts", { label: "Speaking", colour: 2 }],
  ["thinker", { label: "Thinking", colour: 1 }],
  ["talker", { label: "Speaking", colour: 2 }],
]);
const COLOURS = 4;

const duration = (ms) => (Math.round(ms) < 1000 ? `${Math.round(ms)} ms` : `${(ms / 1000).toFixed(2)} s`);

export function timingsFigure(timings, output, playback) {
  const total = timings.reduce((sum, { ms }) => sum + ms, 0);
  const bar = element("div", "bar");
  const legend = element("ul");
  timings.forEach(({ stage, ms }, index) => {
    const { label = stage, colour = index % COLOURS } = STAGES.get(stage) ?? {};
    const segment = bar.appendChild(element("span"));
    const entry = legend.appendChild(element("li", "", `${label} `, element("b", "", duration(ms))));
    segment.style.flexGrow = ms;
    for (const node of [segment, entry]) {
      node.style.setProperty("--colour", `var(--stage-${colour})`);
      node.title = `The ${stage} stage's time to its first output`;
    }
  });
  const caption = element("figcaption", "", element("b", "", duration(total)), ` to first ${output}`, playback);
  return element("figure", "timings", caption, bar, legend);
}

export function describePlayback({ playedMs, gaps, silentMs }) {
  if (!playedMs) return "";
  const waits = gaps ? `${gaps} ${gaps === 1 ? "gap" : "gaps"} (${duration(silentMs)})` : "no gaps";
  return `played ${(playedMs / 1000).toFixed(1)} s, ${waits}`;
}
