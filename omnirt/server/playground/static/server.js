// Reaching the server, with its key if it has one.

import { byId } from "./dom.js";

// Relative to this file, so that a proxy's prefix and scheme are kept.
const address = (path) => new URL(`../v1/${path}`, import.meta.url);
const STORED_KEY = `omnirt-key ${address("").pathname}`;

let key = "";
try {
  key = sessionStorage.getItem(STORED_KEY) ?? "";
} catch {
  // Storage is blocked, so the key is asked for at each visit.
}

// Headers and `btoa` take one character for each byte.
const keyBytes = () => String.fromCharCode(...new TextEncoder().encode(key));

function askForKey() {
  const dialog = byId("key-dialog");
  byId("key-refused").hidden = !key;
  byId("key").value = "";
  dialog.showModal();
  return new Promise((resolve, reject) => {
    const cause = "This server needs its key. Send a message or press Talk to enter it.";
    dialog.oncancel = () => reject(Object.assign(new Error(cause), { status: 401 }));
    byId("key-form").onsubmit = () => {
      key = byId("key").value.trim();
      try {
        sessionStorage.setItem(STORED_KEY, key);
      } catch {
        // As above.
      }
      resolve();
    };
  });
}

/** A refusal is thrown, with the server's words and its `status`. */
export async function call(path, options = {}) {
  const headers = key ? { Authorization: `Bearer ${keyBytes()}` } : {};
  const response = await fetch(address(path), { headers, cache: "no-store", ...options }).catch(() => {
    throw new Error("The server cannot be reached. Check that it is running, then try again.");
  });
  if (response.status === 401) return askForKey().then(() => call(path, options));
  if (response.ok) return response;
  const cause = (await response.json().catch(() => null))?.error?.message;
  const answered = `The server answered ${response.status} for ${address(path).pathname}`;
  throw Object.assign(new Error(cause ? `${answered}: ${cause}.` : `${answered}.`), { status: response.status });
}

const get = async (path) => (await call(path)).json();

let describing = null;

/** Asks for the key if it is missing or wrong, which a refused WebSocket would not reveal. */
export function describeServer() {
  describing ??= get("audio/voices")
    .then(async ({ voices }) => {
      const [{ id, tasks }] = (await get("models")).data;
      return { voices, model: id, tasks };
    })
    .finally(() => (describing = null));
  return describing;
}

export function openSocket() {
  const url = address("realtime");
  url.protocol = url.protocol.replace("http", "ws");
  const encoded = btoa(keyBytes()).replaceAll("+", "-").replaceAll("/", "_").replaceAll("=", "");
  return new WebSocket(url, key ? ["realtime", `omnirt-key.${encoded}`] : ["realtime"]);
}
