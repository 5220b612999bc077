// The shield panel: rules and bans, how each service stands, the block lists and XDP.

/** @import { Anomaly, BlockList, Guarded, Rule, Shield, Xdp } from "./types.js" */
/** @import { Child } from "./dom.js" */
/** @import { Columns } from "./widgets.js" */
import { explain, get } from "./requests.js";
import { byId, html, render } from "./dom.js";
import * as format from "./format.js";
import { repeat } from "./schedule.js";
import { aside, code, empty, health, row, setState, state, table, warning } from "./widgets.js";

const POLL_MS = 3000;
/** Each node may have 10,000 bans. */
const MAX_ROWS = 100;

/** @type {Record<string, [tone: string, meaning: string]>} */
const MODES = {
  off: ["", "only lists and bans apply"],
  watch: ["here", "rules against floods only report"],
  enforce: ["good", "rules against floods drop what they match"],
};
/** @type {Record<string, string>} */
const STAGES = {
  connection: "connections",
  hello: "TLS handshakes",
  first_datagram: "new UDP flows",
  datagram: "datagrams",
  request: "requests",
};
/** @type {Record<string, string>} */
const DROPS = { list: "Lists", rule: "Bans and rules", syn_limit: "Too many SYNs" };

/** @type {Columns} */
const RULES = [
  ["Matches", "wide"],
  ["Service", "titled"],
  ["From", "titled"],
  ["Action", "titled"],
  ["Matched", "number"],
  ["Time left", "number"],
  ["Why", "wide"],
];
/** @type {Columns} */
const SERVICES = [["Service"], ["Anomaly score"]];

export function startShield() {
  repeat(POLL_MS, () =>
    get("shield").then(draw, (error) => render(byId("shield-notes"), warning(explain(error)))),
  );
}

/** @param {{status: Shield, rules: Rule[]}} answer */
function draw({ status, rules }) {
  const [tone, meaning] = MODES[status.mode];
  setState("shield-mode", tone, `${status.mode} · ${meaning}`);
  const unheard = Object.entries(status.unheard);
  render(
    byId("shield-notes"),
    status.bans_error &&
      warning(`Changes to the bans last only until a restart: ${status.bans_error}`),
    ...unheard.map(([node, why]) => warning(`No bans or rules from ${node}: ${why}`)),
  );
  byId("shield-body").hidden = false;
  render(
    byId("shield-rules"),
    rules.length
      ? table("rules stacked", RULES, rules.slice(0, MAX_ROWS).map(ruleRow))
      : noRules(status.mode),
  );
  render(
    byId("shield-more"),
    ...(rules.length > MAX_ROWS
      ? [
          `${format.count(rules.length - MAX_ROWS)} more are not shown. `,
          code("farspan shield rules"),
          " lists all.",
        ]
      : []),
  );
  render(byId("shield-services"), ...servicesPart(status));
  render(byId("shield-lists"), ...listsPart(status));
  render(byId("shield-xdp"), ...xdpPart(status.xdp));
}

/** @param {string} mode */
function noRules(mode) {
  const advice = {
    off: ["Set ", code('mode = "watch"'), " in ", code("[shield]"), " to have floods reported."],
    watch: ["A flood would be reported here, and ", code('mode = "enforce"'), " would stop it."],
  }[mode] ?? ["A flood gets a rule by itself."];
  const ban = code("farspan shield ban CIDR");
  return empty("No rules and no bans", ...advice, " Shut a client out with ", ban, ".");
}

/** @param {Rule} rule */
function ruleRow({ id, node, service, stage, signature, why, enforced, matched, expires }) {
  const conditions = Object.entries(signature).map(([field, value]) =>
    html("div", { class: "mono" }, html("span", { class: "note" }, `${field} `), String(value)),
  );
  const secondsLeft = Math.max(1, Math.ceil((Date.parse(expires) - Date.now()) / 1000));
  return row(RULES, [
    [...conditions, aside(stage ? `rule ${id} · ${STAGES[stage] ?? stage}` : `ban ${id}`)],
    [service ?? html("span", { class: "note" }, "all")],
    [node],
    [enforced ? state("bad", "drop") : state("warn", "watch")],
    [format.count(matched)],
    [format.duration(secondsLeft * 1000)],
    [aside(why)],
  ]);
}

/** @type {(status: Shield) => Child[]} */
function servicesPart({ services, mode }) {
  if (!services.length) return [empty("No services", "Each service is watched once it runs.")];
  const rows = services.map((service) =>
    row(SERVICES, [loadCell(service, mode), scoreCell(service.anomaly)]),
  );
  return [
    html("div", { class: "scroll" }, table("guarded", SERVICES, rows)),
    services.some(({ anomaly }) => !anomaly) &&
      aside(
        "A score needs four hours of stored traffic, with 30 or more flows every five minutes.",
      ),
  ];
}

/** @type {(service: Guarded, mode: string) => Child[]} */
function loadCell({ name, overloaded, enforced_rules, watched_rules }, mode) {
  const [rules, title] = [enforced_rules + watched_rules, html("b", {}, name)];
  if (mode === "off") return [state("", title), aside("not watched")];
  if (overloaded) return [state("bad", title), aside("overloaded", "bad")];
  if (rules) return [state("warn", title), aside(format.plural(rules, "rule"), "warn")];
  return [state("good", title), aside("calm")];
}

/** @type {(anomaly: Anomaly?) => Child[]} */
function scoreCell(anomaly) {
  if (!anomaly) return [html("span", { class: "note" }, "learning")];
  const { score, threshold, alert, moved } = anomaly;
  return [
    html("span", { class: alert && "bad" }, score.toFixed(1), alert && " · unusual"),
    html("span", { class: "note" }, ` · threshold ${threshold.toFixed(1)}`),
    html("progress", {
      class: alert ? "bad" : "good",
      value: score,
      max: threshold,
      "aria-label": "Score against its threshold",
    }),
    ...moved.map(({ feature, usual, now }) =>
      aside(`${feature} from ${usual.toFixed(2)} to ${now.toFixed(2)}`),
    ),
  ];
}

/** @type {(status: Shield) => Child[]} */
function listsPart({ lists, listed }) {
  if (!lists.length)
    return [empty("No block lists", "Name files in ", code("deny_files"), ...inShield())];
  return [
    ...lists.map(listLines),
    aside(`Connections and datagrams stopped in user space: ${format.count(listed)}`),
  ];
}

/** @param {BlockList} list */
function listLines({ file, prefixes, bad_lines, warnings, error }) {
  const facts = [
    format.plural(prefixes, "prefix", "prefixes"),
    bad_lines && format.plural(bad_lines, "bad line"),
  ];
  return html(
    "div",
    { class: "entry" },
    state(`${error ? "bad" : bad_lines ? "warn" : "good"} mono`, file),
    aside(facts.filter(Boolean).join(" · "), bad_lines ? "warn" : ""),
    aside(error && `The last good list stays in force: ${error}`, "bad"),
    ...warnings.map((line) => aside(line)),
    bad_lines > warnings.length && aside(`and ${format.count(bad_lines - warnings.length)} more`),
  );
}

/** @type {(status: Xdp) => Child[]} */
function xdpPart({ interfaces, dropped }) {
  if (!interfaces.length) {
    const advice = "To drop packets in the kernel, name interfaces in ";
    return [empty("XDP is off", advice, code("xdp"), ...inShield())];
  }
  const drops = Object.entries(dropped).map(([cause, packets]) =>
    aside(`${DROPS[cause] ?? cause}: ${format.plural(packets, "packet")} dropped`),
  );
  return [
    ...interfaces.map(({ name, attached, error }) =>
      html(
        "div",
        { class: "entry" },
        attached ? health("good", name, "attached") : health("warn", name, "user space only"),
        aside(error),
      ),
    ),
    ...drops,
  ];
}

const inShield = () => [" under ", code("[shield]"), ", then run ", code("farspan reload"), "."];
