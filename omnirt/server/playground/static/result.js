// The video or image that is shown, and what a list says about each.

import { byId, element } from "./dom.js";

const player = byId("player");
const drawing = byId("drawing");
const download = byId("download");

let shown = null; // A job's id, or an image's record.

export function complain(text) {
  byId("studio-notice").hidden = !text;
  byId("studio-notice").textContent = text;
  if (text) byId("studio-notice").scrollIntoView({ block: "nearest" });
}

export const isPlaying = () => !player.paused && !player.ended;

/** Whoever is writing the next prompt keeps it in view. */
export function reveal(node) {
  if (!document.activeElement.matches("textarea")) node?.scrollIntoView({ block: "nearest" });
}

/** With an `item`, only if that one is shown. */
export function hideResult(item = shown) {
  if (item !== shown) return;
  player.pause();
  if (download.href.startsWith("blob:")) URL.revokeObjectURL(download.href);
  shown = null;
  player.hidden = drawing.hidden = byId("result").hidden = true;
}

export function showResult(item, blob, name, caption) {
  hideResult();
  shown = item;
  const node = blob.type.startsWith("video/") ? player : drawing;
  node.src = download.href = URL.createObjectURL(blob);
  download.download = name;
  byId("caption").textContent = caption;
  node.hidden = byId("result").hidden = false;
  reveal(byId("result"));
}

/** A long prompt is cut to two lines until it is pressed. */
export function promptOf(text) {
  const summary = Object.assign(element("summary", "", element("span", "", text)), { dir: "auto" });
  return element("details", "prompt", summary);
}

export const timeOf = (ms) => new Date(ms).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
