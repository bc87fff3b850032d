// Elements are built from nodes and strings, never from markup, so users' text stays text.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name.slice("on".length), value);
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...children.flat(Infinity).filter((child) => child !== false && child != null));
  return element;
}

/** Makes an HTML element. An attribute such as onclick takes a function, and false or null leaves a thing out. */
export const h = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/**
 * Gives an element these children, changing only what differs, so that focus, selection and a click in progress
 * survive a refresh. Listeners are not carried over: put them on the element itself.
 */
export function update(element, ...children) {
  patchChildren(element, h("div", {}, children));
}

function patchChildren(old, wanted) {
  const nodes = [...wanted.childNodes];
  while (old.childNodes.length > nodes.length) old.lastChild.remove();
  nodes.forEach((node, i) => {
    const present = old.childNodes[i];
    if (!present) old.append(node);
    else if (present.isEqualNode(node)) return;
    else if (present.nodeName !== node.nodeName || !node.attributes) present.replaceWith(node);
    else {
      for (const name of present.getAttributeNames()) if (!node.hasAttribute(name)) present.removeAttribute(name);
      for (const { name, value } of node.attributes) present.setAttribute(name, value);
      patchChildren(present, node);
    }
  });
}

/** Makes a line that is hidden until its show method is given a message. */
export function notice() {
  const element = h("p", { class: "notice", role: "alert" });
  return { element, show: (message = "") => update(element, message || null) };
}

export const table = (headings, rows) =>
  h("table", {},
    h("thead", {}, h("tr", {}, headings.map((heading) => h("th", { scope: "col" }, heading)))),
    h("tbody", {}, rows.map((cells) => h("tr", {}, cells.map((cell) => h("td", {}, cell))))));

/** Calls back with an element's width whenever that changes, until the signal aborts. */
export function watchWidth(element, signal, onWidth) {
  let width = 0;
  const observer = new ResizeObserver(() => {
    if (element.clientWidth === 0 || element.clientWidth === width) return;
    width = element.clientWidth;
    // Drawing may resize the element, which an observer's own callback must not do.
    requestAnimationFrame(() => signal.aborted || onWidth(width));
  });
  observer.observe(element);
  signal.addEventListener("abort", () => observer.disconnect());
}
