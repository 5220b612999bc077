// Reads `Proxy-Status` (RFC 9209). What comes out is safe to log: no secret, no control character.

import type { ProxyRefusal } from "./error.js";

/** RFC 8941, section 3: a string, a separator, or a run of anything else. */
const TOKEN = /"(?:[^"\\]|\\.)*"|[,;=]|[^\s",;=]+/g;

export function parseRefusal(
  status: number,
  fields: readonly string[],
  secrets: readonly string[],
): ProxyRefusal {
  const list = fields.flatMap((field) => /^proxy-status:(.*)$/is.exec(field)?.[1] ?? []).join();
  const members = parseList(list);
  // Each proxy on the way adds a member; the one that met the error names it.
  const member = members.find(({ parameters }) => parameters.has("error")) ?? members[0];
  const clean = (text: string | undefined) =>
    text &&
    secrets.reduce((rest, secret) => rest.replaceAll(secret, "***"), text).replace(/\p{C}/gu, "?");
  return {
    status,
    node: clean(member?.name),
    error: clean(member?.parameters.get("error")),
    details: clean(member?.parameters.get("details")),
  };
}

export function describeRefusal({ status, node, error, details }: ProxyRefusal): string {
  const parts = [status, error, node && `at ${node}`, details && `(${details})`];
  const advice = status === 407 ? "; check the proxy's user and secret" : "";
  return parts.filter(Boolean).join(" ") + advice;
}

function parseList(list: string) {
  const members: { name: string; parameters: Map<string, string> }[] = [];
  const tokens = [",", ...(list.match(TOKEN) ?? [])];
  tokens.forEach((token, at) => {
    const [next = "", equals, value = ""] = tokens.slice(at + 1, at + 4);
    if (token === "," && next) members.push({ name: unquote(next), parameters: new Map() });
    if (token === ";" && equals === "=") members.at(-1)?.parameters.set(next, unquote(value));
  });
  return members;
}

function unquote(token: string): string {
  return token.startsWith('"') ? token.slice(1, -1).replace(/\\(.)/g, "$1") : token;
}
