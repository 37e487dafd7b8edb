// Builds elements from data. Text only ever becomes text nodes, so no name or log can be markup.

const SVG_TAGS = new Set(["svg", "path", "line", "text"]);

export const byId = (id) => document.getElementById(id);

/** `h("a.slice", {href}, child...)`. Children that are null, false or empty are left out. */
export function h(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (value != null) setAttribute(element, name, value);
  }
  element.classList.add(...classes.filter(Boolean));
  element.append(...present(children));
  return element;
}

/** Makes `parent` show `children` with the fewest changes, so that focus and selection survive a refresh. */
export function show(parent, ...children) {
  const fresh = present(children).map((child) => (child instanceof Node ? child : new Text(child)));
  const keys = new Set(fresh.map(keyOf));
  for (const old of [...parent.childNodes]) {
    if (keyOf(old) && !keys.has(keyOf(old))) old.remove();
  }
  let old = parent.firstChild;
  for (const node of fresh) {
    if (old?.nodeName === node.nodeName && keyOf(old) === keyOf(node)) {
      if (!old.isEqualNode(node)) update(old, node);
      old = old.nextSibling;
    } else {
      parent.insertBefore(node, old);
    }
  }
  while (old) {
    const next = old.nextSibling;
    old.remove();
    old = next;
  }
}

export function badge(state) {
  return h("span.badge", { class: state }, state);
}

export function table(headers, rows, whenEmpty) {
  if (!rows.length) return h("p.panel.empty", {}, whenEmpty);
  const head = h("tr", {}, headers.map((header) => h("th", { scope: "col" }, header)));
  return h("div.panel.sheet", {}, h("table", {}, h("thead", {}, head), h("tbody", {}, rows)));
}

export function row(key, cells) {
  const hint = (cell) => (typeof cell === "string" && cell.length > 40 ? cell : null);
  return h("tr", { "data-key": key }, cells.map((cell) => h("td", { title: hint(cell) }, cell)));
}

function present(children) {
  return children.flat(Infinity).filter((child) => child != null && child !== false && child !== "");
}

function keyOf(node) {
  return node.dataset?.key;
}

function setAttribute(element, name, value) {
  // The page's security policy forbids style attributes, but not this.
  if (name === "style") element.style.cssText = value;
  else element.setAttribute(name, value);
}

function update(old, node) {
  if (node instanceof Text) {
    old.data = node.data;
    return;
  }
  for (const name of old.getAttributeNames()) {
    if (!node.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of node.attributes) {
    if (old.getAttribute(name) !== value) setAttribute(old, name, value);
  }
  show(old, [...node.childNodes]);
}
