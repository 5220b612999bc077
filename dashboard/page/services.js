// The table of services, with the health of each target and claim.

/** @import { Claim, Counts, Service, Status, Target } from "./types.js" */
import { byId, html, render } from "./dom.js";
import { FAILED, failures } from "./close-reasons.js";
import * as format from "./format.js";
import { aside, code, empty, equals, health, row, searchLink, state, table } from "./widgets.js";

/** @type {import("./widgets.js").Columns} */
const COLUMNS = [
  ["Service", "wide"],
  ["Listens on", "wide"],
  ["Targets", "wide"],
  ["Open", "number"],
  ["Down", "number"],
  ["Up", "number"],
  ["Failed", "number"],
];

/** @param {Status} status */
export function showServices({ services, exit }) {
  const rows = services.map(serviceRow);
  if (exit.flows || Object.keys(exit.ended).length) {
    const name = [state("good", html("b", {}, "Exit")), aside("dialled for other nodes")];
    rows.push(row(COLUMNS, [name, [], [], ...countCells(exit, null)]));
  }
  render(
    byId("services-body"),
    rows.length
      ? table("services stacked", COLUMNS, rows)
      : empty(
          "No services",
          "Add a ",
          code("[[forward]]"),
          ", a ",
          code("[[proxy]]"),
          " or a ",
          code("[[site]]"),
          " to the file, then run ",
          code("farspan reload"),
          ".",
        ),
  );
}

/** @param {Service} service */
function serviceRow(service) {
  const filter = equals("service", service.name);
  const up = service.state === "up";
  const expires = service.certificate_expires;
  return row(COLUMNS, [
    [
      state(up ? "good" : "warn", searchLink(filter, html("b", {}, service.name))),
      aside([service.kind, ...service.protocols, ...(up ? [] : [service.state])].join(" · ")),
      aside(service.error, "warn"),
    ],
    [
      ...service.listen.map((address) => html("div", { class: "mono" }, address)),
      ...service.claims.map(claimLine),
      service.kind === "claim" && !service.listen.length && aside("counted under its site"),
      expires !== null && aside(certificate(expires * 1000 - Date.now())),
    ],
    [
      ...service.targets.map(targetLine),
      service.kind === "proxy" && aside("chosen by each client"),
      service.http && aside(responses(service.http.responses)),
    ],
    ...countCells(service, `${filter} and ${FAILED}`),
  ]);
}

/** @param {Record<string, number>} byClass */
function responses(byClass) {
  const counts = Object.entries(byClass).flatMap(([name, count]) =>
    count ? `${name}: ${format.count(count)}` : [],
  );
  return counts.length ? ["responses", ...counts].join(" · ") : "no responses yet";
}

/** @param {number} remainingMs */
function certificate(remainingMs) {
  if (remainingMs < 0) return "certificate has expired";
  return `certificate ends in ${format.plural(Math.ceil(remainingMs / 86400e3), "day")}`;
}

/** @param {Target} target */
function targetLine({ target, up, backup, flows, connect_ms }) {
  const facts = [
    up ? "up" : "down",
    backup && "backup",
    up && connect_ms !== null && format.duration(connect_ms),
    flows && `${format.count(flows)} open`,
  ];
  return health(up ? "good" : "bad", target, facts.filter(Boolean).join(" · "));
}

/** @param {Claim} claim */
function claimLine(claim) {
  const tone = { held: "good", refused: "bad" }[claim.state] ?? "warn";
  return health(
    tone,
    claim.address ?? `${claim.node}:${claim.ports}`,
    claim.error ?? `${claim.state} · ${claim.node}`,
  );
}

/** @type {(counts: Counts, filter: string?) => import("./dom.js").Child[][]} */
function countCells(counts, filter) {
  const failed = failures(counts);
  const figure = html("span", { class: failed ? "bad" : "note" }, format.count(failed));
  const dropped = Object.values(counts.dropped).reduce((sum, it) => sum + it, 0);
  return [
    [format.count(counts.flows)],
    [format.bytes(counts.bytes_down)],
    [format.bytes(counts.bytes_up)],
    [
      failed && filter ? searchLink(filter, figure) : figure,
      dropped > 0 && aside(`${format.plural(dropped, "datagram")} dropped`),
      counts.would_refuse > 0 && aside(`${format.count(counts.would_refuse)} would be refused`),
    ],
  ];
}
