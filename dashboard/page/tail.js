// The live tail. It holds one stream at a time, and at most MAX_ROWS records shown or held back.

/** @import { Flow } from "./types.js" */
import { Refusal, stream } from "./requests.js";
import { byId, control, render } from "./dom.js";
import { flowRow, flowTable } from "./flows.js";
import * as format from "./format.js";
import { sleep } from "./schedule.js";
import { empty, setState, showFilterError, warning } from "./widgets.js";

const MAX_ROWS = 200;
const MAX_NOTICES = 3;
const RETRY_MS = 2000;

let current = new AbortController();
/** @type {[tone: string, label: string]} */
let connection = ["", "Connecting"];
let paused = false;
/** Oldest first. @type {Flow[]} */
let held = [];

export function startTail() {
  byId("tail-form").addEventListener("submit", (event) => {
    event.preventDefault();
    follow();
  });
  byId("tail-scope").addEventListener("change", follow);
  byId("tail-pause").addEventListener("click", () => {
    paused = !paused;
    render(byId("tail-pause"), paused ? "Resume" : "Pause");
    add([]);
  });
  follow();
}

async function follow() {
  current.abort();
  current = new AbortController();
  const { signal } = current;
  const params = { where: control("tail-filter").value, node: control("tail-scope").value };
  held = [];
  byId("tail-results").replaceChildren(
    empty("Waiting for flows", "Each one appears here as it ends."),
  );
  showState(["", "Connecting"]);

  while (!signal.aborted) {
    try {
      const batches = await stream("tail", params, signal);
      showFilterError("tail", params.where);
      render(byId("tail-notes"));
      showState(["good", "Live"]);
      /** @type {Set<string>} */
      let notices = new Set();
      for await (const batch of batches) {
        if (signal.aborted) return;
        const fresh = batch.flatMap((line) => line.notice ?? []);
        notices = new Set([...notices, ...fresh].slice(-MAX_NOTICES));
        render(byId("tail-notes"), ...[...notices].map(warning));
        add(batch.filter((line) => !("notice" in line)));
      }
    } catch (error) {
      if (signal.aborted) return;
      if (error instanceof Refusal) showFilterError("tail", params.where, error);
      if (error instanceof Refusal && error.column) {
        byId("tail-results").replaceChildren();
        return showState(["", "Stopped"]);
      }
    }
    showState(["warn", "Reconnecting"]);
    await sleep(RETRY_MS);
  }
}

/** @param {Flow[]} flows */
function add(flows) {
  held = [...held, ...flows].slice(-MAX_ROWS);
  if (!paused && held.length) {
    const results = byId("tail-results");
    if (!results.querySelector("tbody")) results.replaceChildren(flowTable([]));
    const body = /** @type {HTMLTableSectionElement} */ (results.querySelector("tbody"));
    body.prepend(...held.splice(0).reverse().map(flowRow));
    while (body.rows.length > MAX_ROWS) body.deleteRow(-1);
  }
  showState(connection);
}

/** @param {typeof connection} next */
function showState(next) {
  connection = next;
  const waiting = `${format.count(held.length)}${held.length === MAX_ROWS ? "+" : ""} new`;
  if (paused) setState("tail-state", "", `Paused · ${waiting}`);
  else setState("tail-state", ...connection);
}
