// Puts text on the page. Job output is never inserted as HTML.
export const select = (selector) => document.querySelector(selector);

export function element(tag, ...children) {
  const node = document.createElement(tag);
  node.append(...children);
  return node;
}

export function fill(section, rows) {
  const cells = (row) => row.map((text) => element("td", text ?? ""));
  select(`${section} tbody`).replaceChildren(...rows.map((row) => element("tr", ...cells(row))));
}

export function formatSeconds(seconds) {
  if (seconds === null) return "";
  if (seconds < 120) return `${seconds < 10 ? Number(seconds.toFixed(1)) : Math.round(seconds)} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}
