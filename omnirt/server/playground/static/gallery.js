// The generated images. The server keeps none, so the browser does.

import { button, byId, element } from "./dom.js";
import { complain, hideResult, promptOf, showResult, timeOf } from "./result.js";
import { records, tabStorage } from "./storage.js";

const store = records("pictures");
const list = byId("picture-list");

let restored = null;

const captionOf = ({ size, seed }) => `${size} · seed ${seed}`;

function show(picture) {
  tabStorage.set("picture", picture.id ?? null);
  showResult(picture, picture.blob, `picture-${picture.seed}.png`, captionOf(picture));
}

function addRow(picture) {
  const src = URL.createObjectURL(picture.blob);
  const thumbnail = Object.assign(element("img"), { loading: "lazy", alt: "", src });
  const remove = button("Delete", () => {
    if (!confirm("Delete this picture from this browser, for good?")) return;
    store.delete(picture.id);
    hideResult(picture);
    row.remove();
    URL.revokeObjectURL(src);
  });
  const facts = element("p", "facts", `${timeOf(picture.made)} · ${captionOf(picture)}`);
  const controls = element("div", "controls", thumbnail, button("Show", () => show(picture)), remove);
  const row = element("li", "", promptOf(picture.prompt), facts, controls);
  list.prepend(row);
}

export async function addPicture(picture) {
  await restored;
  picture.id = await store.put(picture);
  if (!picture.id) complain("The browser has no room to keep this picture. Download it before you leave the page.");
  addRow(picture);
  show(picture);
}

export function listPictures(on) {
  byId("pictures").hidden = !on;
  if (!on) return;
  restored ??= store.all().then((pictures = []) => {
    pictures.forEach(addRow);
    const last = pictures.find(({ id }) => id === tabStorage.get("picture"));
    if (last) show(last);
  });
}
