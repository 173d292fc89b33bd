// Requests to the server, with its API key if it has one.

import { byId } from "./dom.js";
import { explain } from "./labels.js";
import { tabStorage } from "./storage.js";

// Relative to this file, so that a proxy's prefix and scheme are kept.
const address = (path) => new URL(`../v1/${path}`, import.meta.url);
const NEEDS_KEY = "This server needs its key.";

let key = tabStorage.get("key") ?? "";
let asking = null;

// Headers and `btoa` take one character for each byte.
const keyBytes = () => String.fromCharCode(...new TextEncoder().encode(key));

/** Resolves to whether one was entered. */
function askForKey() {
  const dialog = byId("key-dialog");
  return (asking ??= new Promise((resolve) => {
    byId("key-refused").hidden = !key;
    dialog.returnValue = "";
    dialog.showModal();
    dialog.onclose = () => {
      if (dialog.returnValue) tabStorage.set("key", (key = byId("key").value.trim()));
      byId("key").value = "";
      asking = null;
      resolve(Boolean(dialog.returnValue));
    };
  }));
}

/**
 * A refusal is thrown, in the page's words and with its `status` and `param`. A `background` call opens no dialog,
 * which would take the keyboard from whoever is typing. `names` are those of the files in the body.
 */
export async function call(path, options = {}) {
  const { background, names, send = fetch, ...init } = options;
  const sentKey = key;
  const headers = key ? { Authorization: `Bearer ${keyBytes()}` } : {};
  const response = await send(address(path), { headers, cache: "no-store", ...init }).catch(() => {
    throw new Error("The server cannot be reached. Check that it is running.");
  });
  const { ok, status } = response;
  if (ok) return response;
  if (status === 401 && (key !== sentKey || (!background && (await askForKey())))) return call(path, options);
  const { message, param } = (await response.json().catch(() => null))?.error ?? {};
  const text = status === 401 ? NEEDS_KEY : message ? explain(message, names) : `The server answered ${status}.`;
  throw Object.assign(new Error(text), { status, param });
}

/** Seeds come as strings, since they have more digits than a number keeps. A quote within a string is escaped. */
export async function readJson(response) {
  return JSON.parse((await response.text()).replace(/"seed":\s*(-?\d+)/g, '"seed":"$1"'));
}

export const callJson = async (path, options) => readJson(await call(path, options));

/** Whether the server is still loading or stopping, as `error` said. It logs each refusal, but no probe. */
export async function isStillUnready(error) {
  if (error?.status !== 503) return false;
  const probe = await fetch(address("../health/ready"), { cache: "no-store" }).catch(() => null);
  const { reason } = (await probe?.json().catch(() => null)) ?? {};
  return Boolean(reason) && explain(reason) === error.message;
}

/** A `send` for `call` that tells how far the upload has got, which `fetch` does not. `onProgress` may abort it. */
export function uploader(onProgress) {
  return (url, { method, headers, body }) =>
    new Promise((resolve, reject) => {
      const request = new XMLHttpRequest();
      request.open(method, url);
      for (const [name, value] of Object.entries(headers)) request.setRequestHeader(name, value);
      request.upload.onprogress = ({ loaded, total }) => onProgress(loaded, total, () => request.abort());
      request.onload = () => resolve(new Response(request.responseText || null, { status: request.status }));
      request.onerror = request.onabort = reject;
      request.send(body);
    });
}

export function openSocket() {
  const url = address("realtime");
  url.protocol = url.protocol.replace("http", "ws");
  const encoded = btoa(keyBytes()).replaceAll("+", "-").replaceAll("/", "_").replaceAll("=", "");
  return new WebSocket(url, key ? ["realtime", `omnirt-key.${encoded}`] : ["realtime"]);
}
