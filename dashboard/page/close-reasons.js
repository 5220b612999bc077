// Which close reasons are failures. The live charts, the history and the tables all ask here.

/** A refusal, such as `denied` or the shield's `blocked`, is not among them. */
const ORDINARY = [
  "finished",
  "incomplete_close",
  "reset",
  "idle_timeout",
  "shutdown",
  "closed",
  "upgraded",
];

export const FAILED = `not end in [${ORDINARY.map((end) => JSON.stringify(end)).join(", ")}]`;

/** @param {string} end */
export const isFailure = (end) => !ORDINARY.includes(end);

/** @param {import("./types.js").Counts} counts */
export function failures({ ended }) {
  return Object.entries(ended).reduce((sum, [end, flows]) => sum + (isFailure(end) ? flows : 0), 0);
}
