// Finding and making elements.

export const byId = (id) => document.getElementById(id);

/** A child that is a string becomes a text node, never markup. */
export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}
