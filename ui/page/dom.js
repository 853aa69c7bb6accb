// Builds the page's elements. Users' text only ever becomes text nodes, and is never parsed.

// Shows what would otherwise be invisible, or would reorder the text around it.
export function visible(text) {
  const escape = (letter) => `\\u{${letter.codePointAt(0).toString(16)}}`;
  return String(text).replace(/[\p{Cc}\p{Bidi_Control}\u2028\u2029]/gu, escape);
}

function nodesOf(children) {
  const given = children.flat(Infinity).filter((child) => child || child === 0);
  return given.map((child) => (child instanceof Node ? child : visible(child)));
}

// `kind` is a tag and its classes, as in "p.quiet". A plain object first gives its properties.
export function element(kind, ...children) {
  const [tag, ...classes] = kind.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes.filter(Boolean));
  if (children[0]?.constructor === Object) Object.assign(node, children.shift());
  node.append(...nodesOf(children));
  return node;
}

export function fill(node, ...children) {
  node.replaceChildren(...nodesOf(children));
}

export function link(place, text) {
  return element("a", { href: `#${new URLSearchParams(place)}` }, text);
}

export function section(title, controls, ...children) {
  const heading = element("div.heading", element("h2", title), element("div.controls", controls));
  return element("section", heading, ...children);
}

// Each is [label, value, remark].
export function facts(all) {
  const fact = ([label, value, remark]) =>
    element("div.fact", element("span", label), element("b", value), remark && element("span", remark));
  return element("div.facts", all.map(fact));
}

export function badge(text, tone = "") {
  return element(`span.badge.${tone}`, text);
}

// A column is [heading, classes, a function from a row to its cell]. `special` may give a row's
// whole element instead, and is told how to make the usual one.
export function table(columns, rows, special = (row, usual) => usual()) {
  const headings = columns.map(([heading, classes]) => element(`th.${classes}`, heading));
  const usual = (row) => element("tr", columns.map(([, classes, cell]) => element(`td.${classes}`, [cell(row)])));
  const body = rows.map((row) => special(row, () => usual(row)));
  return element("div.scroll", element("table", element("thead", element("tr", headings)), element("tbody", body)));
}

// Nothing if all rows fit on one page.
export function pager(from, size, total, go) {
  if (total <= size && from === 0) return null;
  const button = (text, to) => element("button", { disabled: to < 0 || to >= total, onclick: () => go(to) }, text);
  const shown = `${count(from + 1)}–${count(Math.min(from + size, total))} of ${count(total)}`;
  return element("div.controls.pager", element("span.quiet", shown), button("Previous", from - size), button("Next", from + size));
}

export function progress(done, total) {
  return element("progress", { max: Math.max(total, 1), value: done });
}

export function count(number) {
  return number === null || number === undefined ? "–" : number.toLocaleString("en");
}

// A value that is not finite comes as text.
export function number(value) {
  if (typeof value !== "number") return value ?? "–";
  const size = Math.abs(value);
  return size !== 0 && (size < 1e-3 || size >= 1e6) ? value.toExponential(2) : String(Number(value.toPrecision(4)));
}

export function bytes(size) {
  const units = ["B", "kB", "MB", "GB", "TB", "PB"];
  const power = Math.min(Math.floor(Math.log10(Math.max(size, 1) * 1.0005) / 3), units.length - 1);
  return `${Number((size / 1000 ** power).toPrecision(3))} ${units[power]}`;
}

// In the reader's time zone, in a form that Plotly takes too.
export function localTime(time) {
  const date = new Date(time);
  return new Date(date - date.getTimezoneOffset() * 60000).toISOString().slice(0, 23).replace("T", " ");
}

export function clock(time) {
  return time ? localTime(time).slice(0, 19) : "–";
}

export function tensorName({ part, name }) {
  return part ? `${part}/${name}` : name;
}
