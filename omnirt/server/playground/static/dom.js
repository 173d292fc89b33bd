// Helpers that find and create elements.

export const byId = (id) => document.getElementById(id);

/** A child that is a string becomes a text node, never markup. */
export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

/** For a list. The second click of a double click could fall on the row that takes the place of this one. */
export function button(label, press) {
  const onclick = (event) => void (event.detail < 2 && press());
  return Object.assign(element("button", "", label), { type: "button", onclick });
}

/** Writing the same text again would end a selection in it, and have a screen reader repeat it. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** Only what is out of place is moved, since a node that moves loses the keyboard's focus. */
export function setChildren(parent, nodes) {
  const wanted = new Set(nodes);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  nodes.forEach((node, index) => parent.children[index] === node || parent.insertBefore(node, parent.children[index]));
}
