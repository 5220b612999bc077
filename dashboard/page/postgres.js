// The PostgreSQL panel: the pools and the caches that this node has. With neither, it is hidden.

/** @import { Cache, Pool, Status } from "./types.js" */
/** @import { Columns } from "./widgets.js" */
import { byId, html, render } from "./dom.js";
import * as format from "./format.js";
import { aside, code, row, state, table } from "./widgets.js";

/** A node may have 4,096 pools. */
const MAX_ROWS = 100;

/** @type {Columns} */
const POOLS = [
  ["Pool", "wide"],
  ["Backends", "wide"],
  ["Transactions", "number"],
  ["Waiting", "number"],
  ["Waits", "number"],
  ["Timeouts", "number"],
];
/** @type {Columns} */
const CACHES = [
  ["Cache", "wide"],
  ["Hit rate", "wide"],
  ["Hits", "number"],
  ["Misses", "number"],
  ["Invalidations", "number"],
  ["Memory", "number"],
];

/** @param {Status} status */
export function showPostgres({ postgres: { pools, caches } }) {
  byId("postgres").hidden = byId("postgres-link").hidden = !pools.length && !caches.length;
  render(byId("postgres-pools"), ...part(POOLS, pools, poolRow));
  render(byId("postgres-caches"), ...part(CACHES, caches, cacheRow));
}

/**
 * @template Item
 * @param {Columns} columns
 * @param {Item[]} items
 * @param {(item: Item) => Element} toRow
 */
function part(columns, items, toRow) {
  const more = items.length - MAX_ROWS;
  return [
    items.length > 0 && table("pools stacked", columns, items.slice(0, MAX_ROWS).map(toRow)),
    more > 0 &&
      html(
        "p",
        { class: "note" },
        `${format.count(more)} more are not shown. `,
        code("farspan status --json"),
        " has all.",
      ),
  ];
}

/** @param {Pool} pool */
function poolRow(pool) {
  const { size, busy, waiting, waits, timeouts } = pool;
  const tone = waiting ? "warn" : "good";
  return row(POOLS, [
    [state(tone, html("b", {}, pool.database)), aside(`${pool.user} at ${pool.target}`)],
    [
      `${format.count(busy)} of ${format.count(size)} busy`,
      html(
        "span",
        { class: "note" },
        ` · ${format.count(pool.pinned)} pinned · ${format.count(pool.idle)} idle`,
      ),
      html("progress", { class: tone, value: busy, max: size, "aria-label": "Busy backends" }),
    ],
    [format.count(pool.transactions)],
    [html("span", { class: waiting ? "warn" : "note" }, format.count(waiting))],
    [
      format.count(waits),
      waits > 0 && aside(`mean ${format.duration(pool.waited_us / waits / 1e3)}`),
    ],
    [html("span", { class: timeouts ? "bad" : "note" }, format.count(timeouts))],
  ]);
}

/** A node lists a cache only after its first miss, so the rate has a divisor. @param {Cache} cache */
function cacheRow({ target, database, hits, misses, invalidations, bytes }) {
  const rate = hits / (hits + misses);
  return row(CACHES, [
    [state("good", html("b", {}, database)), aside(`at ${target}`)],
    [
      `${format.percent(rate)} of what can be cached`,
      html("progress", { class: "good", value: rate, "aria-label": "Hit rate" }),
    ],
    [format.count(hits)],
    [format.count(misses)],
    [format.count(invalidations)],
    [format.bytes(bytes)],
  ]);
}
