// Parses addresses. An `Endpoint` holds no character that means anything in an HTTP head.

import { isIPv6 } from "node:net";
import { domainToASCII } from "node:url";
import { SocketError } from "./error.js";

export interface SocketAddress {
  hostname: string;
  port: number;
}

/** `"host:port"`, `"[::1]:port"` or the two parts. */
export type AnySocketAddress = string | SocketAddress;

export interface Endpoint {
  /** An ASCII name, or an IP address without brackets. */
  readonly host: string;
  readonly port: number;
  readonly authority: string;
}

/** RFC 1035, section 2.3.4, less the length octets. */
const LONGEST_NAME = 253;

/** Errors do not quote the input: a URL given by mistake may hold a password. */
export function parseAddress(address: unknown): Endpoint {
  const { hostname, port } = split(address);
  const host = parseHost(hostname);
  if (host === undefined) {
    throw new SocketError("the address's host must be a DNS name or an IP address");
  }
  if (typeof port !== "number" || !Number.isInteger(port) || port < 1 || port > 65535) {
    throw new SocketError("the address's port must be a whole number from 1 to 65535");
  }
  return { host, port, authority: formatAuthority(host, port) };
}

export function parseHost(text: unknown): string | undefined {
  if (typeof text !== "string") return undefined;
  const bare = /^\[(.*)\]$/.exec(text)?.[1] ?? text;
  // A zone names an interface of one machine, and may hold arbitrary text.
  if (isIPv6(bare)) return bare.includes("%") ? undefined : bare;
  // Checked first as well, because the conversion drops line breaks and stops at a slash.
  if (!/^[\p{L}\p{M}\p{N}_.-]+$/u.test(text)) return undefined;
  const name = domainToASCII(text);
  const valid = /^([\w-]{1,63}\.)*[\w-]{1,63}\.?$/.test(name);
  return valid && name.replace(/\.$/, "").length <= LONGEST_NAME ? name : undefined;
}

export function formatAuthority(host: string, port: number): string {
  return isIPv6(host) ? `[${host}]:${port}` : `${host}:${port}`;
}

function split(address: unknown): { hostname?: unknown; port?: unknown } {
  if (typeof address === "object" && address !== null) return address;
  const parts = typeof address === "string" ? /^(\[.*\]|[^:]*):(\d+)$/.exec(address) : null;
  if (!parts) {
    throw new SocketError('the address must be "host:port", "[IPv6]:port" or { hostname, port }');
  }
  return { hostname: parts[1], port: Number(parts[2]) };
}
