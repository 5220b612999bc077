// The host's set-up: the route, the trust and the time limit that all its sockets share.

import { X509Certificate } from "node:crypto";
import { readFileSync } from "node:fs";
import { createSecureContext, type SecureContext } from "node:tls";
import { explain, SocketError } from "./error.js";
import { parseProxy, type ProxyServer } from "./proxy.js";

export interface ConnectOptions {
  /** `http://` or `https://`, then `[user[:secret]@]host[:port]`. Without it, sockets go direct. */
  proxy?: string | URL;
  /** The secret, if the URL has none. It is sent as a Bearer token if the URL has no user. */
  proxySecret?: string;
  /** PEM certificates to trust in place of the roots of Node.js. */
  ca?: string | Uint8Array;
  /** PEM certificates to trust for an `https://` proxy alone. Defaults to `ca`. */
  proxyCa?: string | Uint8Array;
  /** Milliseconds that a socket may take to open, handshakes included. Defaults to 30000. */
  openTimeout?: number;
}

export interface Settings {
  readonly proxy: ProxyServer | undefined;
  readonly trust: SecureContext | undefined;
  readonly proxyTrust: SecureContext | undefined;
  readonly openTimeout: number;
}

/** A longer timer fires at once in Node.js. */
const LONGEST_TIMEOUT = 2 ** 31 - 1;

export function parseSettings(options: ConnectOptions): Settings {
  const { proxy, proxySecret, ca, proxyCa, openTimeout = 30_000 } = options;
  if (!Number.isFinite(openTimeout) || openTimeout < 1 || openTimeout > LONGEST_TIMEOUT) {
    throw new SocketError(`openTimeout must be from 1 to ${LONGEST_TIMEOUT} milliseconds`);
  }
  const trust = parseTrust("ca (FARSPAN_CA)", ca);
  return {
    proxy: proxy === undefined ? undefined : parseProxy(String(proxy), proxySecret),
    trust,
    proxyTrust: parseTrust("proxyCa (FARSPAN_PROXY_CA)", proxyCa) ?? trust,
    openTimeout,
  };
}

/** An empty variable counts as unset, as shells and unit files often leave one so. */
export function readEnvironment(): ConnectOptions {
  const variable = (name: string) => process.env[name] || undefined;
  const file = (name: string) => {
    const path = variable(name);
    try {
      return path === undefined ? undefined : readFileSync(path);
    } catch (error) {
      throw explain(`cannot read the file that ${name} names`, error);
    }
  };
  return {
    proxy: variable("FARSPAN_PROXY"),
    proxySecret: variable("FARSPAN_PROXY_SECRET"),
    ca: file("FARSPAN_CA"),
    proxyCa: file("FARSPAN_PROXY_CA"),
  };
}

function parseTrust(name: string, pem?: string | Uint8Array): SecureContext | undefined {
  if (pem === undefined) return undefined;
  try {
    const ca = Buffer.from(pem).toString();
    // Node.js accepts any text here, and takes an empty one to mean its own roots.
    new X509Certificate(ca);
    return createSecureContext({ ca });
  } catch {
    throw new SocketError(`${name} must hold certificates in PEM form`);
  }
}
