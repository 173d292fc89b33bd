// Which parts of the page are shown. None is until the server has said what it does.

import { byId, setText } from "./dom.js";
import { tabStorage } from "./storage.js";

/** "studio", "chat" or null. */
export let view = null;
/** The error that keeps the server from being used now, or null. */
export let outage = null;

function show(name) {
  view = name;
  byId("studio").hidden = name !== "studio";
  for (const id of ["scroller", "chat-controls", "voice-choice"]) byId(id).hidden = name !== "chat";
  for (const tab of ["studio", "chat"]) byId(`${tab}-tab`).ariaSelected = tab === name;
}

/** A server that generates neither videos nor images has no `medium`, and no tabs. */
export function offerViews(medium, chats) {
  byId("tabs").hidden = !medium;
  byId("studio-tab").textContent = medium === "video" ? "Video" : "Pictures";
  byId("chat-tab").disabled = !chats;
  byId("chat-tab").title = chats ? "" : "To talk as well, start the server with --llm.";
  show(!medium || (chats && (view ?? tabStorage.get("view")) === "chat") ? "chat" : "studio");
}

export function showOutage(error) {
  outage = error;
  const locked = error?.status === 401;
  byId("outage").hidden = !error;
  byId("enter-key").hidden = !locked;
  if (error) setText(byId("outage-text"), error.message + (locked ? "" : " This page goes on when it is ready."));
}

for (const name of ["studio", "chat"]) {
  byId(`${name}-tab`).onclick = () => {
    tabStorage.set("view", name);
    show(name);
  };
}
