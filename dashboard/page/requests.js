// Requests to the node. A request that lacks the token waits for the user to give it.

import { askForToken, authorization } from "./token.js";

/** Far longer than the second that a node spends on a query. */
const TIMEOUT_MS = 10_000;

/** Parameters that are empty are left out. @typedef {Record<string, string | number>} Params */

/** An answer of the node, as opposed to a failure to reach it. */
export class Refusal extends Error {
  /**
   * @param {number} status
   * @param {{error?: string, column?: number}} body
   */
  constructor(status, { error, column }) {
    super(error ?? `The node answered with status ${status}.`);
    this.storeOff = status === 409;
    this.column = column;
  }
}

/** @param {unknown} error */
export const explain = (error) =>
  error instanceof Refusal ? error.message : "The node does not answer.";

/** @type {(name: string, params?: Params) => Promise<any>} */
export async function get(name, params = {}) {
  return (await request(name, params, () => AbortSignal.timeout(TIMEOUT_MS))).json();
}

/**
 * Resolves, once the node has accepted the request, to batches of the JSON lines that it sends.
 * @param {string} name
 * @param {Params} params
 * @param {AbortSignal} signal
 */
export async function stream(name, params, signal) {
  return batches(await request(name, params, () => signal));
}

/** @param {Response} response */
async function* batches({ body }) {
  if (!body) return;
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
    const lines = (unfinished + chunk.value).split("\n");
    unfinished = lines.pop() ?? "";
    yield lines.filter((line) => line.trim()).map((line) => JSON.parse(line));
  }
}

/**
 * @param {string} name
 * @param {Params} params
 * @param {() => AbortSignal} signal Made for each attempt, so that typing a token takes no time limit.
 */
async function request(name, params, signal) {
  const query = Object.entries(params)
    .filter(([, value]) => String(value).trim())
    .map(([key, value]) => `${key}=${encodeURIComponent(value)}`)
    .join("&");
  for (;;) {
    const sent = authorization();
    const response = await fetch(`api/${name}${query && `?${query}`}`, {
      headers: sent ? { Authorization: sent } : {},
      cache: "no-store",
      signal: signal(),
    });
    if (response.ok) return response;
    const body = await response.json().catch(() => ({}));
    if (response.status !== 401) throw new Refusal(response.status, body);
    if (sent === authorization()) await askForToken();
  }
}
