// The table of flow records that the search and the tail share, and the dialog with a whole record.

/** @import { Flow } from "./types.js" */
import { byId, html, render } from "./dom.js";
import { isFailure } from "./close-reasons.js";
import * as format from "./format.js";
import { aside, equals, row, searchLink, state, table } from "./widgets.js";

/** @type {import("./widgets.js").Columns} */
const COLUMNS = [
  ["Ended"],
  ["Service"],
  ["Client", "wide"],
  ["Target", "wide"],
  ["Down", "number"],
  ["Up", "number"],
  ["Lasted", "number"],
  ["End", "wide"],
];

const SEARCHABLE = [
  ...["node", "service", "protocol", "target", "sni", "user", "end"],
  ...["method", "host", "url_path", "status"],
];
const MAX_REQUEST_LINE = 100;

const dialog = /** @type {HTMLDialogElement} */ (byId("record"));
dialog.addEventListener("click", ({ target }) => {
  if (target instanceof Element && target.closest("[data-search]")) dialog.close();
});

/** Its rows have listeners, so it must not go through `render`. @param {Flow[]} flows */
export const flowTable = (flows) => table("flows stacked", COLUMNS, flows.map(flowRow));

/** @param {Flow} flow */
export function flowRow(flow) {
  const ended = flow.ended_at
    ? Date.parse(flow.ended_at)
    : Date.parse(flow.start) + flow.duration_ms;
  const opener = html(
    "button",
    { type: "button", class: "link", "aria-haspopup": "dialog", title: "Show the whole record" },
    format.moment(ended),
  );
  opener.addEventListener("click", () => open(flow));
  const tone = isFailure(flow.end) ? "bad" : flow.end === "finished" ? "good" : "";
  return row(COLUMNS, [
    [opener, flow.weight > 1 && aside(`stands for ${format.compact(flow.weight)}`)],
    [flow.service, aside(`${flow.protocol} · ${flow.node}`)],
    [html("span", { class: "mono" }, flow.client ?? "–"), aside(flow.user)],
    flow.method
      ? [html("span", { class: "mono" }, requestLine(flow)), aside(flow.target)]
      : [html("span", { class: "mono" }, flow.target ?? "–"), aside(flow.sni)],
    [format.bytes(flow.bytes_down)],
    [format.bytes(flow.bytes_up)],
    [format.duration(flow.duration_ms)],
    [state(tone, flow.end), flow.status ? aside(`status ${flow.status}`) : null, aside(flow.error)],
  ]);
}

/** The whole record has the rest of a long one. @param {Flow} flow */
function requestLine({ method, host, url_path }) {
  const line = `${method} ${host ?? ""}${url_path}`;
  return line.length > MAX_REQUEST_LINE ? `${line.slice(0, MAX_REQUEST_LINE)}…` : line;
}

/** @param {Flow} flow */
function open(flow) {
  const fields = Object.entries(flow).flatMap(([name, value]) => {
    const text = Array.isArray(value) ? value.join(" → ") : String(value);
    const searchable = value !== null && SEARCHABLE.includes(name);
    return [
      html("dt", {}, name),
      html(
        "dd",
        { class: value === null && "note" },
        searchable ? searchLink(equals(name, value), text) : text,
      ),
    ];
  });
  render(byId("record-fields"), ...fields);
  dialog.showModal();
}
