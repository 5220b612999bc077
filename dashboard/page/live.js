// The headline figures and the live charts. They come from counters, so an open flow shows.

/** @import { Status } from "./types.js" */
import { Chart, exactly } from "./chart.js";
import { byId, html, render } from "./dom.js";
import * as format from "./format.js";
import { rates } from "./rates.js";

/** The time axis grows from the first to the second, so that a new page is not mostly blank. */
const [SHORTEST_MS, LONGEST_MS] = [20_000, 300_000];

const traffic = new Chart(byId("live-traffic"), {
  title: "Traffic",
  series: [
    { name: "Down", tone: "down" },
    { name: "Up", tone: "up" },
  ],
  format: format.bitRate,
  least: 1000,
});
const errors = new Chart(byId("live-errors"), {
  title: "Errors",
  series: [{ name: "Failed flows", tone: "bad" }],
  format: format.perSecond,
  least: 1,
});

/** @type {import("./rates.js").Reading?} */
let previous = null;
/** @type {{time: number, rate: ReturnType<typeof rates>}[]} */
let samples = [];

/** @param {Status?} status Null if the node did not answer, which leaves a gap. */
export function showLive(status) {
  const now = Date.now();
  const reading = status && { time: performance.now(), status };
  const rate = previous && reading && rates(previous, reading);
  previous = reading;
  if (rate || samples.length) samples.push({ time: now, rate });
  samples = samples.filter(({ time }) => time >= now - LONGEST_MS);

  const from = Math.min(samples[0]?.time ?? now, now - SHORTEST_MS);
  const axis = {
    times: samples.map(({ time }) => time),
    from,
    to: now,
    tick: format.second,
    when: format.second,
    caption: `last ${format.duration(Math.round((now - from) / 1000) * 1000)}`,
  };
  /** @param {"down" | "up" | "errors"} key */
  const values = (key) => samples.map((it) => it.rate && exactly(it.rate[key]));
  const [down, up, failed] = rate
    ? [format.bitRate(rate.down), format.bitRate(rate.up), format.perSecond(rate.errors)]
    : ["–", "–", "–"];
  traffic.show({ ...axis, values: [values("down"), values("up")], summary: [down, up] });
  errors.show({ ...axis, values: [values("errors")], summary: [failed] });

  if (!status) return;
  const draining = status.draining.reduce((sum, worker) => sum + worker.flows, 0);
  const targets = status.services.flatMap((service) => service.targets);
  const healthy = targets.filter((target) => target.up).length;
  render(
    byId("tiles"),
    tile(
      "Open flows",
      format.count(status.flows),
      draining ? `and ${format.count(draining)} draining` : "on this node",
    ),
    tile("Down", down, "to clients"),
    tile("Up", up, "to targets"),
    tile("Errors", failed, "flows that failed"),
    targets.length
      ? tile(
          "Targets up",
          `${healthy} of ${targets.length}`,
          healthy < targets.length ? `${targets.length - healthy} down` : "all healthy",
          healthy < targets.length,
        )
      : tile("Targets up", "–", "none configured"),
    tile("Memory", format.bytes(status.memory.used), `of ${format.bytes(status.memory.limit)}`),
  );
}

/** @type {(name: string, value: string, detail: string, alarming?: boolean) => Element} */
function tile(name, value, detail, alarming) {
  return html(
    "div",
    {},
    html("dt", {}, name),
    html("dd", {}, value, html("small", { class: alarming && "bad" }, detail)),
  );
}
