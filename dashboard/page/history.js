// The history panel: charts and rankings from the store. Its queries go one at a time, which
// leaves the node's other places to searches and to other people.

/** @import { Answer, Estimate, Group } from "./types.js" */
import { explain, get, Refusal } from "./requests.js";
import { Chart, exactly, withInterval } from "./chart.js";
import { byId, control, html, render } from "./dom.js";
import { FAILED } from "./close-reasons.js";
import * as format from "./format.js";
import { oneAtATime, repeat } from "./schedule.js";
import { aside, empty, equals, evicted, searchLink, storeOff, warning } from "./widgets.js";

const REFRESH_MS = 30_000;
const RANKED = 8;

/** Each range's bucket in minutes, and how many it has. @type {Record<string, [number, number]>} */
const RANGES = {
  "1h": [1, 60],
  "6h": [5, 72],
  "24h": [15, 96],
  "7d": [120, 84],
  "30d": [360, 120],
};

const bytesChart = new Chart(byId("history-bytes"), {
  title: "Bytes",
  series: [
    { name: "Down", tone: "down" },
    { name: "Up", tone: "up" },
  ],
  format: format.bytes,
  least: 1024,
  base: 1024,
});
const flowsChart = new Chart(byId("history-flows"), {
  title: "Flows",
  series: [{ name: "Ended", tone: "flow" }],
  format: format.count,
  least: 2,
});
const failuresChart = new Chart(byId("history-failures"), {
  title: "Failures",
  series: [{ name: "Failed", tone: "bad" }],
  format: format.count,
  least: 2,
});

export const chosenRange = () =>
  /** @type {HTMLInputElement} */ (byId("range").querySelector(":checked")).value;

export function startHistory() {
  const refresh = oneAtATime(load);
  for (const id of ["range", "rank"]) {
    byId(id).addEventListener("change", () => {
      byId("history-body").setAttribute("aria-busy", "true");
      refresh();
    });
  }
  const refreshIfSeen = async () => (document.hidden ? undefined : refresh());
  document.addEventListener("visibilitychange", refreshIfSeen);
  repeat(REFRESH_MS, refreshIfSeen);
}

/** @param {() => boolean} superseded */
async function load(superseded) {
  const since = chosenRange();
  const rank = control("rank").value;
  const [minutes, buckets] = RANGES[since];
  const overTime = { every: `${minutes}m`, limit: buckets + 2 };
  /** @type {import("./requests.js").Params[]} */
  const queries = [
    { ...overTime, sum: "bytes_down" },
    { ...overTime, sum: "bytes_up" },
    { ...overTime, where: FAILED },
    { by: "client", sum: rank, limit: RANKED },
    { by: "service,end", where: FAILED, limit: RANKED },
  ];
  /** @type {Answer<Group>[]} */
  const answers = [];
  try {
    for (const query of queries) {
      answers.push(await get("query", { since, ...query }));
      if (superseded()) return;
    }
  } catch (error) {
    byId("history-body").hidden = true;
    render(byId("precision"));
    render(
      byId("history-notes"),
      error instanceof Refusal && error.storeOff ? storeOff() : warning(explain(error)),
    );
    return;
  }

  const [down, up, failed, clients, causes] = answers.map(({ rows }) => rows);
  const warnings = new Set(answers.flatMap((answer) => answer.warnings));
  const completeSince = answers[0].complete_since;
  render(
    byId("history-notes"),
    ...[...warnings].map(warning),
    completeSince && evicted(completeSince),
    !down.length &&
      empty(
        "No flows yet",
        `None has ended in the last ${since}. A flow counts here when it ends; until then it shows under Traffic.`,
      ),
  );
  render(byId("precision"), down.length > 0 && precision(answers));
  byId("history-body").hidden = !down.length;
  byId("history-body").removeAttribute("aria-busy");
  if (!down.length) return;

  const axis = timeAxis(minutes * 60e3, buckets, down);
  bytesChart.show(plot(axis, [down, up], "sum", format.bytes));
  flowsChart.show(plot(axis, [down], "count", format.count));
  failuresChart.show(plot(axis, [failed], "count", format.count));
  render(
    byId("top-clients"),
    ranking(clients, rank ? "sum" : "count", "down", ({ client }) =>
      client === null
        ? html("span", { class: "note" }, "no address")
        : searchLink(equals("client", client), client),
    ),
  );
  render(
    byId("top-failures"),
    causes.length
      ? ranking(causes, "count", "bad", ({ service, end }) =>
          searchLink(
            `${equals("service", service)} and ${equals("end", end)}`,
            end,
            aside(` ${service}`),
          ),
        )
      : empty("Nothing failed", `Every flow of the last ${since} ended in an ordinary way.`),
  );
}

/** @param {Estimate} value */
const isEstimated = ({ lower, upper }) => lower !== upper;

/** @param {Answer<Group>[]} answers */
function precision(answers) {
  const resolution = Math.min(...answers.map((answer) => answer.resolution));
  const bands = "bands are 95% confidence intervals";
  if (resolution < 1) return `estimated from a ${format.percent(resolution)} sample · ${bands}`;
  const thinned = answers.some(({ rows }) => rows.some(({ count }) => isEstimated(count)));
  return thinned ? `records were thinned under load · ${bands}` : "exact, from every record";
}

/**
 * The node leaves empty buckets out, so they are counted from its newest one up to the present.
 * @param {number} step
 * @param {number} buckets
 * @param {Group[]} rows
 */
function timeAxis(step, buckets, rows) {
  const newest = Date.parse(rows[rows.length - 1].time);
  const to = newest + Math.max(0, Math.floor((Date.now() - newest) / step)) * step;
  const times = Array.from({ length: buckets }, (_, index) => to - (buckets - 1 - index) * step);
  return {
    times,
    from: times[0],
    to,
    tick: step * buckets > 86400e3 ? format.day : format.minute,
    when: (/** @type {number} */ time) => `${format.day(time)} ${format.minute(time)}`,
    caption: `per ${format.duration(step)}`,
    unfinished: true,
  };
}

/**
 * @param {ReturnType<typeof timeAxis>} axis
 * @param {Group[][]} series
 * @param {"count" | "sum"} measure
 * @param {(value: number) => string} words
 */
function plot(axis, series, measure, words) {
  const values = series.map((rows) => {
    const byTime = new Map(rows.map((row) => [Date.parse(row.time), row[measure]]));
    return axis.times.map((time) => byTime.get(time) ?? exactly(0));
  });
  const summary = series.map((rows) => {
    const total = rows.reduce((sum, row) => sum + row[measure].estimate, 0);
    return (rows.some((row) => isEstimated(row[measure])) ? "≈ " : "") + words(total);
  });
  return { ...axis, values, summary };
}

/**
 * @param {Group[]} rows
 * @param {"count" | "sum"} measure
 * @param {string} tone
 * @param {(row: Group) => Element} label
 */
function ranking(rows, measure, tone, label) {
  const words = measure === "sum" ? format.bytes : format.count;
  const most = Math.max(1, ...rows.map((row) => row[measure].estimate));
  const items = rows.map((row) => {
    const value = row[measure];
    const margin =
      isEstimated(value) &&
      aside(` ±${format.percent((value.upper - value.estimate) / (value.estimate || 1))}`);
    return html(
      "li",
      {},
      label(row),
      html("progress", { class: tone, max: most, value: value.estimate, "aria-hidden": "true" }),
      html(
        "span",
        { class: "number", title: withInterval(value, words) },
        words(value.estimate),
        margin,
      ),
    );
  });
  return html("ol", { class: "ranking" }, ...items);
}
