// The conversation on the page.

import { byId, element } from "./dom.js";
import { tabStorage } from "./storage.js";
import { describePlayback, timingsFigure } from "./timings.js";

const log = byId("transcript");
const scroller = byId("scroller");

// The view follows the newest turn, unless the reader has scrolled up.
let following = true;
let lastTop = 0;
scroller.addEventListener("scroll", () => {
  const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 40;
  following = atEnd || (following && scroller.scrollTop >= lastTop);
  lastTop = scroller.scrollTop;
});
const observer = new ResizeObserver(() => {
  if (following && log.childElementCount) scroller.scrollTop = scroller.scrollHeight;
});
observer.observe(log);
observer.observe(scroller);

class Turn {
  words = element("p", "words");
  remark = element("p", "remark");

  constructor(role, heading) {
    this.words.dir = "auto";
    this.node = element("article", `turn pending ${role}`, element("h3", "", heading), this.words, this.remark);
    this.node.ariaBusy = "true"; // A screen reader then reads it once, not at every word.
    log.append(this.node);
  }

  append(text) {
    this.words.append(this.words.hasChildNodes() ? text : text.trimStart());
  }

  finish(remark = "") {
    this.remark.textContent = remark;
    this.node.classList.remove("pending");
    this.node.ariaBusy = "false";
  }

  settle(text, remark) {
    this.words.textContent = text;
    this.finish(remark);
  }

  fail(message) {
    this.node.classList.add("failed");
    this.finish(message);
  }
}

class Reply extends Turn {
  #playback = element("span", "playback");

  interrupt() {
    this.finish("Interrupted.");
  }

  /** Strikes out what follows `heard`, which is all that the server has kept. */
  keep(heard) {
    const whole = this.words.textContent;
    const kept = heard.trim();
    const rest = whole.startsWith(kept) ? whole.slice(kept.length) : "";
    this.words.replaceChildren(element("span", "heard", kept), element("del", "unheard", rest));
    if (rest.trim()) this.finish("Interrupted. The model forgets the part that you did not hear.");
  }

  showTimings(timings, output) {
    this.node.append(timingsFigure(timings, output, this.#playback));
  }

  showPlayback(playback) {
    this.#playback.textContent = describePlayback(playback);
  }
}

export function addUserTurn(heading, picture) {
  const turn = new Turn("user", heading);
  if (picture) turn.words.before(Object.assign(element("img"), { src: picture, alt: "Your picture" }));
  following = true;
  return turn;
}

export const addReply = () => new Reply("assistant", "Model");

export function endTranscript() {
  if (!log.lastElementChild?.matches(".turn")) return;
  log.append(element("p", "divider", "Session ended. The next one starts afresh."));
}

/** Its words outlast a reload. Its images would not fit. */
export function saveTranscript() {
  const turns = [...log.querySelectorAll(".turn")].map((node) => ({
    role: node.matches(".user") ? "user" : "assistant",
    heading: node.querySelector("h3").textContent,
    words: node.querySelector(".words").textContent,
    remark: node.querySelector("img") ? "Sent with a picture." : node.querySelector(".remark").textContent,
    last: !node.nextElementSibling?.matches(".turn"),
  }));
  tabStorage.set("transcript", turns);
}

for (const { role, heading, words, remark, last } of tabStorage.get("transcript") ?? []) {
  new Turn(role, heading).settle(words, remark);
  if (last) endTranscript();
}
