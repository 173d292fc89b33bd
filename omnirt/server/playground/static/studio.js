// The form that asks for a video or an image.

import { byId, setText } from "./dom.js";
import { addPicture, listPictures } from "./gallery.js";
import { cancelJob, followJob, listJobs } from "./jobs.js";
import { addReferences, appendReferences } from "./references.js";
import { complain, hideResult } from "./result.js";
import { call, callJson, readJson, uploader } from "./server.js";
import { keepDraft } from "./storage.js";

// With so much still to send, an abort comes before the server can have made a job.
const UNSENT_BYTES = 2 ** 20;

const form = byId("brief");

let medium = null;
let work = null; // Its AbortController, while a request is under way.

/** Without `percent`, the bar only shows that work goes on. */
function showProgress(text, percent) {
  setText(byId("studio-status"), text);
  percent === undefined ? byId("progress").removeAttribute("value") : (byId("progress").value = percent);
}

/** A prompt is sent as it is written, so that the server can say what is wrong with a blank one. */
const filled = () => [...new FormData(form)].filter(([name, value]) => name === "prompt" || value.trim());

async function makePicture(signal) {
  showProgress("Drawing…");
  const fields = Object.fromEntries(filled());
  const drawing = new AbortController();
  signal.onabort = () => drawing.abort();
  const body = JSON.stringify(fields);
  const response = await call("images/generations", { method: "POST", body, signal: drawing.signal });
  signal.onabort = null; // It is already generated, so a cancel would only throw it away.
  const { data, size } = await readJson(response);
  const blob = new Blob([Uint8Array.from(atob(data[0].b64_json), (byte) => byte.charCodeAt())], { type: "image/png" });
  await addPicture({ blob, prompt: fields.prompt, size, seed: data[0].seed, made: Date.now() });
}

/** A request that may have arrived is never aborted, since only its answer tells which job to cancel. */
async function makeVideo(signal) {
  showProgress("Sending…");
  const body = new FormData();
  for (const [name, value] of filled()) body.append(name, value);
  const names = await appendReferences(body);
  const send = uploader((sent, total, abort) => {
    if (!signal.aborted) showProgress("Sending…", sent < total ? (100 * sent) / total : undefined);
    else if (total - sent > UNSENT_BYTES) abort();
  });
  const { id } = await callJson("videos", { method: "POST", body, names, send });
  if (!signal.aborted) await followJob(id, names);
  if (signal.aborted) await cancelJob(id);
}

async function generate() {
  const busy = (on) => {
    byId("make").disabled = on;
    byId("working").hidden = !on;
  };
  const { signal } = (work = new AbortController());
  complain("");
  busy(true);
  try {
    await (medium === "video" ? makeVideo : makePicture)(signal);
  } catch (error) {
    if (!signal.aborted) {
      form.elements[error.param]?.focus();
      complain(error.message);
    }
  }
  work = null;
  busy(false);
}

export function dropFiles(files) {
  medium === "video" ? addReferences(files) : complain("This model takes no references.");
}

/** `made` is "video", "image" or null. What the form holds is kept, even where this model has no use for it. */
export function offerStudio(made) {
  if (made === medium) return;
  if (medium) complain("");
  medium = made;
  hideResult();
  for (const node of form.querySelectorAll(".for-video")) node.hidden = medium !== "video";
  form.elements.seconds.disabled = medium !== "video";
  listJobs(medium === "video");
  listPictures(medium === "image");
}

form.querySelectorAll("[name], select").forEach(keepDraft);
form.onsubmit = (event) => {
  event.preventDefault();
  if (!work) generate();
};
// A job is accepted so quickly that a double click would send two.
byId("make").onclick = (event) => event.detail < 2;
byId("cancel").onclick = () => {
  work?.abort();
  showProgress("Cancelling…");
  byId("prompt").focus();
};
// Leaving would end the request, or lose the answer that a cancel waits for.
addEventListener("beforeunload", (event) => work && event.preventDefault());
