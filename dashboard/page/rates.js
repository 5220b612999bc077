// Turns two readings of a node's counters into rates, which are never negative.

/** @import { Counts, Status } from "./types.js" */
import { failures } from "./close-reasons.js";

/** @typedef {{time: number, status: Status}} Reading */

/**
 * Bits and failed flows a second, or null if the readings cannot be compared.
 * @param {Reading} before
 * @param {Reading} after
 */
export function rates(before, after) {
  const seconds = (after.time - before.time) / 1000;
  if (before.status.pid !== after.status.pid || seconds <= 0) return null;
  const earlier = accounts(before.status);

  // Service by service, since a reload that removes one takes its counts out of the total.
  /** @param {(counts: Counts) => number} read */
  const rate = (read) => {
    let growth = 0;
    for (const [key, counts] of accounts(after.status)) {
      growth += Math.max(0, read(counts) - read(earlier.get(key) ?? counts));
    }
    return growth / seconds;
  };
  return {
    down: 8 * rate((it) => it.bytes_down),
    up: 8 * rate((it) => it.bytes_up),
    errors: rate(failures),
  };
}

/** @param {Status} status */
function accounts({ services, exit }) {
  const all = new Map([["exit", exit]]);
  for (const service of services) all.set(`${service.kind} ${service.name}`, service);
  return all;
}
