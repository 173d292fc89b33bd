// The controls. A session is opened only when the user asks for something, since a server may have just one.

import { Conversation } from "./conversation.js";
import { byId, setText } from "./dom.js";
import { openMicrophone } from "./microphone.js";
import { toDataUrl, watchForPictures } from "./picture.js";
import { poll } from "./polling.js";
import { callJson, isStillUnready } from "./server.js";
import { openSession } from "./session.js";
import { Speaker } from "./speaker.js";
import { keepDraft, tabStorage } from "./storage.js";
import { dropFiles, offerStudio } from "./studio.js";
import { endTranscript, saveTranscript } from "./transcript.js";
import { offerViews, outage, showOutage, view } from "./views.js";
import { chooseVoice, listVoices } from "./voices.js";

const STATES = {
  idle: "Not connected",
  connecting: "Connecting…",
  permission: "Waiting for the microphone…",
  ready: "Connected",
  listening: "Listening",
  hearing: "Hearing you…",
  thinking: "Thinking…",
  speaking: "Speaking",
};
const LACKS = {
  hearing: "To talk, start the server with --asr.",
  sight: "For pictures, give --llm a vision model.",
  speech: "To hear replies, start the server with --tts, or store a voice if its model clones them.",
  security: "Browsers allow the microphone only on https or localhost.",
};

const ALL_INPUTS = ["text", "audio", "image"];
const WATCH_MS = 2000;
const LOCKED_MS = 60_000; // The server logs each call without its key.

const speaker = new Speaker();
const message = byId("message");
const voice = byId("voice");
const talk = byId("talk");

let described = null; // The server's model card, as JSON. It differs after any restart.
let inputs = ALL_INPUTS; // Until a session says otherwise.
let speaks = true;
let connecting = null;
let session = null;
let conversation = null;
let openingMicrophone = false;
let closeMicrophone = null;
let picture = tabStorage.get("attachment");
let sending = false;

function notify(text) {
  byId("notice").hidden = !text;
  byId("notice-text").textContent = text;
}

function currentState() {
  if (connecting) return "connecting";
  if (openingMicrophone) return "permission";
  if (!conversation) return "idle";
  return conversation.activity ?? (closeMicrophone ? "listening" : "ready");
}

function render() {
  const state = currentState();
  const show = (id, text) => setText(byId(id), text);
  const hears = inputs.includes("audio");
  const sees = inputs.includes("image");
  const lacks = { hearing: !hears, security: hears && !isSecureContext, sight: !sees, speech: !speaks };
  show("status", STATES[state]);
  show("limits", Object.keys(lacks).flatMap((name) => (lacks[name] ? LACKS[name] : [])).join(" "));
  byId("status").dataset.state = state;
  byId("stop").hidden = !["thinking", "speaking"].includes(conversation?.activity);
  byId("end").hidden = !session;
  byId("send").disabled = sending || !(message.value.trim() || picture);
  byId("attach").disabled = !sees;
  byId("attachment").hidden = !picture;
  talk.disabled = !hears || !isSecureContext;
  talk.classList.toggle("live", Boolean(closeMicrophone));
  show("talk-label", closeMicrophone ? "Mute" : "Talk");
}

/** Makes a handler of `task`, whose failure is shown to the user. */
function action(task) {
  return async (...given) => {
    notify("");
    try {
      await task(...given);
    } catch (error) {
      notify(error.message);
    }
    render();
  };
}

/** Unless in the `background`, it asks for a missing or wrong key, which a refused WebSocket would not reveal. */
async function describe(background = false) {
  const [card] = (await callJson("models", { background })).data;
  const changed = described !== (described = JSON.stringify(card));
  if (changed) {
    const medium = card.tasks.find((task) => ["video", "image"].includes(task)) ?? null;
    byId("model").textContent = card.id.split("/").findLast(Boolean);
    byId("model").title = card.id;
    if (!session) inputs = ALL_INPUTS;
    offerViews(medium, card.tasks.includes("chat"));
    offerStudio(medium);
  }
  if (changed || outage || !background) {
    const { voices } = await callJson("audio/voices", { background });
    listVoices(voice, voices);
    speaks = voices.length > 0;
  }
  showOutage(null);
}

let mayAskForKey = true; // Once when the page opens, and then only on request.

/** Follows the server as it loads, stops, and comes back with another model. */
const watch = poll(async () => {
  if (await isStillUnready(outage)) return WATCH_MS;
  await describe(!mayAskForKey).catch(showOutage);
  mayAskForKey &&= !described && outage.status !== 401;
  render();
  return outage?.status === 401 ? LOCKED_MS : WATCH_MS;
});

async function connect() {
  if (session) return;
  connecting ??= startSession().finally(() => (connecting = null));
  render();
  await connecting;
}

async function startSession() {
  await describe();
  session = await openSession(receive, (reason) => {
    endSession();
    const cause = reason ? `The server ended the session: ${reason}.` : "The connection was lost.";
    notify(`${cause} Send a message or press Talk to start again.`);
  });
  inputs = session.capabilities.input;
  conversation = new Conversation({ send: session.send, speaker, onChange: render, onError: notify });
  conversation.useVoice(voice.value);
}

function receive(event) {
  // An image that is waiting belongs to what the user now says.
  if (event.type === "input_audio_buffer.speech_started" && picture) {
    conversation.add("", picture);
    picture = null;
  }
  conversation.receive(event);
}

function endSession() {
  session.close();
  conversation.close();
  session = conversation = null;
  stopListening();
  endTranscript();
  render();
}

async function startListening() {
  const early = []; // What is said while the session opens.
  let deliver = (frame) => early.push(frame);
  const onFrame = (frame) => {
    talk.style.setProperty("--level", Math.min(1, 2 * Math.max(...frame)).toFixed(2));
    deliver(frame);
  };
  const onLost = action(() => {
    stopListening();
    throw new Error("The microphone was disconnected. Press Talk to try again.");
  });

  openingMicrophone = true;
  render();
  try {
    await speaker.open();
    closeMicrophone = await openMicrophone(onFrame, onLost);
    await connect();
    if (!inputs.includes("audio")) throw new Error(`This server cannot hear. ${LACKS.hearing}`);
    deliver = (frame) => conversation.hear(frame);
    early.splice(0).forEach(deliver);
  } catch (error) {
    closeMicrophone?.();
    closeMicrophone = null;
    throw error;
  } finally {
    openingMicrophone = false;
  }
}

function stopListening() {
  closeMicrophone?.();
  closeMicrophone = null;
  conversation?.hearSilence();
}

/** The draft stays in its box until there is a session to take it, and a `suggestion` leaves it there. */
async function send(suggestion) {
  if (sending || !(suggestion || message.value.trim() || picture)) return;
  sending = true;
  try {
    await speaker.open();
    await connect();
    if (suggestion) return conversation.ask(suggestion);
    if (picture && !inputs.includes("image")) throw new Error(`This model cannot see. ${LACKS.sight}`);
    if (message.value.trim() || picture) conversation.ask(message.value.trim(), picture);
    message.value = "";
    picture = null;
  } finally {
    sending = false;
  }
}

async function attach([file, ...others]) {
  const url = await toDataUrl(file);
  if (inputs.includes("image")) await connect();
  if (!inputs.includes("image")) throw new Error(`This model cannot see. ${LACKS.sight}`);
  byId("preview").src = picture = url;
  message.focus();
  if (others.length) notify(`A message takes one picture, so only ${file.name} was added.`);
}

/** For a button that hides itself, which would leave the keyboard's focus nowhere. */
function onVanishingClick(button, task) {
  button.onclick = action((event) => {
    const byKeyboard = event.detail === 0;
    if (byKeyboard) message.focus();
    return task();
  });
}

byId("composer").onsubmit = action((event) => {
  event.preventDefault();
  return send();
});
message.oninput = render;
message.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("composer").requestSubmit();
};
for (const button of byId("suggestions").children) onVanishingClick(button, () => send(button.textContent));
talk.onclick = action(() => {
  if (!openingMicrophone) return closeMicrophone ? stopListening() : startListening();
});
voice.onchange = () => {
  chooseVoice(voice.value);
  conversation?.useVoice(voice.value);
};
byId("enter-key").onclick = () => {
  mayAskForKey = true;
  watch();
};
onVanishingClick(byId("stop"), () => conversation.interrupt());
onVanishingClick(byId("end"), endSession);
onVanishingClick(byId("detach"), () => (picture = null));
onVanishingClick(byId("dismiss"), () => notify(""));
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !event.isComposing) conversation?.interrupt();
});
function save() {
  saveTranscript();
  tabStorage.set("attachment", picture);
}
// A browser may discard a tab that is out of view, with no other event.
document.addEventListener("visibilitychange", save);
addEventListener("pagehide", () => {
  if (session) endSession(); // A page that is kept for the Back button would otherwise keep its session too.
  save();
});
watchForPictures((files) => view && (view === "studio" ? dropFiles : action(attach))(files));

keepDraft(message);
if (picture) byId("preview").src = picture;
render();
watch();
