// Images that are chosen, pasted or dropped, made small enough to send.

import { byId } from "./dom.js";

// A JPEG of this size stays far below the 15 MiB that an event may hold.
const LONGEST_SIDE = 1536;

export async function toDataUrl(file) {
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error(`This browser cannot read ${file.name} as a picture. Try a JPEG, PNG or WebP file.`);
  });
  const scale = Math.min(1, LONGEST_SIDE / Math.max(bitmap.width, bitmap.height));
  const canvas = document.createElement("canvas");
  canvas.width = Math.ceil(bitmap.width * scale);
  canvas.height = Math.ceil(bitmap.height * scale);
  const context = canvas.getContext("2d");
  context.fillStyle = "white"; // JPEG would turn what is transparent black.
  context.fillRect(0, 0, canvas.width, canvas.height);
  context.imageSmoothingQuality = "high";
  context.drawImage(bitmap, 0, 0, canvas.width, canvas.height);
  bitmap.close();
  return canvas.toDataURL("image/jpeg", 0.9);
}

export function watchForPictures(onFiles) {
  const input = byId("file");
  const highlight = (on) => document.body.classList.toggle("dropping", on);
  const accept = (event, files) => {
    if (!files.length) return;
    event.preventDefault();
    onFiles([...files]);
  };

  byId("attach").onclick = () => input.click();
  input.onchange = (event) => {
    accept(event, input.files);
    input.value = ""; // Or choosing the same file again would be no change.
  };
  document.addEventListener("paste", (event) => {
    // Office programs copy an image of the text along with it.
    if (!event.clipboardData.types.includes("text/rtf")) accept(event, event.clipboardData.files);
  });
  document.addEventListener("dragover", (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    highlight(true);
  });
  document.addEventListener("dragleave", () => highlight(false));
  document.addEventListener("drop", (event) => {
    highlight(false);
    accept(event, event.dataTransfer.files);
  });
}
