// Small pieces that several panels share.

/** @import { Child } from "./dom.js" */
import { explain, Refusal } from "./requests.js";
import { byId, control, html, render } from "./dom.js";
import * as format from "./format.js";

/** @type {(title: string, ...advice: Child[]) => Element} */
export const empty = (title, ...advice) =>
  html("div", { class: "empty" }, html("strong", {}, title), html("p", {}, ...advice));

/** @param {string} text */
export const code = (text) => html("code", {}, text);

/** @param {string} text */
export const warning = (text) => html("p", { class: "banner warn" }, text);

/** @param {string} since */
export const evicted = (since) =>
  warning(
    `The store has every record only since ${format.moment(Date.parse(since))}. Earlier ones have been removed.`,
  );

/** A lesser line under a cell's main one. @type {(text: Child, tone?: string) => Child} */
export const aside = (text, tone = "") => text && html("small", { class: tone }, text);

/** @type {(tone: string, ...label: Child[]) => Element} */
export const state = (tone, ...label) => html("span", { class: `state ${tone}` }, ...label);

/** @type {(id: string, tone: string, label: string) => void} */
export function setState(id, tone, label) {
  byId(id).className = `state ${tone}`;
  render(byId(id), label);
}

/** @type {(tone: string, name: string, facts: string) => Element} */
export function health(tone, name, facts) {
  return html(
    "div",
    { class: "health" },
    state(`${tone} mono`, name),
    aside(facts, tone === "good" ? "" : tone),
  );
}

export const storeOff = () =>
  empty(
    "The store is off",
    "This node keeps no records, so it has no past to show. The live charts and the tail still work.",
  );

/** A button that searches for `filter`. @type {(filter: string, ...label: Child[]) => Element} */
export const searchLink = (filter, ...label) =>
  html("button", { type: "button", class: "link", "data-search": filter, title: filter }, ...label);

/** @type {(field: string, value: unknown) => string} */
export const equals = (field, value) => `${field} == ${JSON.stringify(value)}`;

/** Each column's title and class. @typedef {[title: string, style?: string][]} Columns */

/** @type {(style: string, columns: Columns, rows: Element[]) => Element} */
export function table(style, columns, rows) {
  const titles = columns.map(([title, align]) => html("th", { scope: "col", class: align }, title));
  return html(
    "table",
    { class: style },
    html("thead", {}, html("tr", {}, ...titles)),
    html("tbody", {}, ...rows),
  );
}

/** @type {(columns: Columns, cells: Child[][], style?: string) => Element} */
export function row(columns, cells, style) {
  return html(
    "tr",
    { class: style },
    ...columns.map(([title, align], index) =>
      html("td", { class: align, "data-title": title }, ...cells[index]),
    ),
  );
}

/**
 * Shows why a panel's filter failed, with a caret where the node points. No error clears it.
 * @param {"search" | "tail"} panel
 * @param {string} filter
 * @param {unknown} [error]
 */
export function showFilterError(panel, filter, error) {
  const column = error instanceof Refusal ? error.column : undefined;
  control(`${panel}-filter`).setAttribute("aria-invalid", String(Boolean(column)));
  if (!error) return render(byId(`${panel}-error`));
  const words = column ? `Column ${column}: ${explain(error)}` : explain(error);
  render(
    byId(`${panel}-error`),
    html("div", { class: "banner bad" }, column ? pointAt(filter, column) : null, words),
  );
}

/** @type {(filter: string, column: number) => Element} */
function pointAt(filter, column) {
  // The node counts characters, where a string's indexes count UTF-16 units.
  const characters = [...filter];
  return html(
    "pre",
    {},
    characters.slice(0, column - 1).join(""),
    html("mark", { class: "caret" }, characters[column - 1] ?? " "),
    characters.slice(column).join(""),
  );
}
