// Checks the options of one `connect` call, before anything is dialled.

import { isIP } from "node:net";
import { parseHost } from "./address.js";
import { SocketError } from "./error.js";

export type SecureTransportKind = "off" | "on" | "starttls";

export interface SocketOptions {
  /** Whether TLS starts never (the default), at once, or on `startTls()`. */
  secureTransport?: SecureTransportKind;
  /** Whether `writable` stays open after the peer has finished. Defaults to false. */
  allowHalfOpen?: boolean;
  /** The name to ask for, and to check the certificate against. Defaults to the host. */
  sni?: string | null;
  /** The application protocols to offer, the most wanted first. */
  alpn?: readonly string[];
}

export interface Options {
  readonly secureTransport: SecureTransportKind;
  readonly allowHalfOpen: boolean;
  readonly sni: string | undefined;
  readonly alpn: readonly string[];
}

/** RFC 7301, section 3.1. */
const LONGEST_PROTOCOL = 255;

export function parseOptions(options: SocketOptions | null | undefined): Options {
  const secureTransport = options?.secureTransport ?? "off";
  if (!["off", "on", "starttls"].includes(secureTransport)) {
    throw new SocketError('secureTransport must be "off", "on" or "starttls"');
  }
  const sni = parseSni(options?.sni);
  const alpn = parseAlpn(options?.alpn ?? []);
  if (secureTransport === "off" && (sni !== undefined || alpn.length > 0)) {
    throw new SocketError('sni and alpn need secureTransport "on" or "starttls"');
  }
  return { secureTransport, allowHalfOpen: Boolean(options?.allowHalfOpen), sni, alpn };
}

function parseSni(sni: unknown): string | undefined {
  if (sni === undefined || sni === null) return undefined;
  const name = parseHost(sni);
  if (name === undefined || isIP(name)) throw new SocketError("sni must be a DNS name");
  return name;
}

function parseAlpn(alpn: unknown): string[] {
  const fits = (name: unknown): name is string =>
    typeof name === "string" && name !== "" && Buffer.byteLength(name) <= LONGEST_PROTOCOL;
  if (!Array.isArray(alpn) || !alpn.every(fits)) {
    throw new SocketError(`alpn must be a list of names of 1 to ${LONGEST_PROTOCOL} bytes`);
  }
  return [...alpn];
}
