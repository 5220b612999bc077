// The search panel: the newest stored records that match a filter.

/** @import { Answer, Flow } from "./types.js" */
import { get, Refusal } from "./requests.js";
import { byId, control, onPress, render } from "./dom.js";
import { FAILED } from "./close-reasons.js";
import { flowTable } from "./flows.js";
import * as format from "./format.js";
import { chosenRange } from "./history.js";
import { oneAtATime } from "./schedule.js";
import { code, empty, evicted, searchLink, showFilterError, storeOff, warning } from "./widgets.js";

const LIMIT = 100;
const EXAMPLES = [
  "client in 10.0.0.0/8",
  'sni contains "example"',
  "bytes_down > 1MiB and duration_ms > 2s",
  "user != null",
  'url_path contains "/api/" and status >= 500',
  FAILED,
];

const input = control("search-filter");
const search = oneAtATime(load);

export function startSearch() {
  render(byId("examples"), ...EXAMPLES.map((filter) => searchLink(filter, code(filter))));
  byId("search-form").addEventListener("submit", (event) => {
    event.preventDefault();
    search();
  });
  byId("search-range").addEventListener("change", search);
  onPress("search", (filter) => {
    input.value = filter;
    // What the history ranks must be within the search's reach.
    control("search-range").value = chosenRange();
    reveal();
    search();
  });
  document.addEventListener("keydown", (event) => {
    const typing = event.target instanceof HTMLInputElement && event.target.type !== "radio";
    if (event.key !== "/" || typing || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    reveal();
    input.select();
  });
  search();
}

function reveal() {
  input.focus({ preventScroll: true });
  byId("search").scrollIntoView();
}

/** @param {() => boolean} superseded */
async function load(superseded) {
  const where = input.value;
  const results = byId("search-results");
  render(byId("search-state"), "searching…");
  /** @type {Answer<Flow>} */
  let answer;
  try {
    answer = await get("query", { since: control("search-range").value, where, limit: LIMIT });
  } catch (error) {
    if (superseded()) return;
    const off = error instanceof Refusal && error.storeOff;
    showFilterError("search", where, off ? null : error);
    render(byId("search-state"));
    render(byId("search-notes"));
    results.replaceChildren(off ? storeOff() : "");
    return;
  }
  if (superseded()) return;

  const { rows, warnings, searched_since, complete_since, resolution } = answer;
  showFilterError("search", where);
  render(
    byId("search-state"),
    rows.length < LIMIT ? format.plural(rows.length, "flow") : `the newest ${LIMIT} flows`,
  );
  render(
    byId("search-notes"),
    ...warnings.map(warning),
    complete_since && evicted(complete_since),
    resolution < 1 &&
      warning(`These come from a ${format.percent(resolution)} sample of the records.`),
    searched_since &&
      warning(
        `The search ran out of time. It covers only flows that ended since ${format.moment(Date.parse(searched_since))}.`,
      ),
  );
  results.replaceChildren(
    rows.length
      ? flowTable(rows)
      : where.trim()
        ? empty("No flow matches", "Try a longer range or a looser filter.")
        : empty("No flows yet", "A flow can be found here once it has ended."),
  );
  results.scrollTop = 0;
}
