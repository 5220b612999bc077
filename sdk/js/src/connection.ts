// The layers under a socket: TCP, TLS to the proxy, the tunnel, TLS to the target.
// It outlives `startTls()`, and each of its waits to open or close has a time limit.

import type { Endpoint } from "./address.js";
import { explain, SocketError } from "./error.js";
import type { Link } from "./link.js";
import type { Options } from "./options.js";
import type { Settings } from "./settings.js";
import type { SocketInfo } from "./socket.js";
import { TcpLink } from "./tcp.js";
import { TlsLink, type Handshake } from "./tls.js";
import { openTunnel } from "./tunnel.js";

export interface Opened {
  readonly link: Link;
  readonly info: SocketInfo;
}

/** How long a closed socket waits for the peer's FIN: some round trips on the longest paths. */
const LINGER = 2000;

export class Connection {
  readonly target: Endpoint;
  readonly #options: Options;
  readonly #settings: Settings;
  readonly #tcp: TcpLink;
  readonly #tls: TlsLink[] = [];

  constructor(target: Endpoint, options: Options, settings: Settings) {
    this.target = target;
    this.#options = options;
    this.#settings = settings;
    this.#tcp = new TcpLink(settings.proxy?.endpoint ?? target);
  }

  open(): Promise<Opened> {
    return this.#opening(async () => {
      await this.#reachTarget();
      return this.#options.secureTransport === "on" ? this.#secureTarget() : null;
    });
  }

  /** Starts TLS with the target once the last plain bytes are out. */
  upgrade(flushed: Promise<unknown>): Promise<Opened> {
    return this.#opening(async () => {
      await flushed;
      return this.#secureTarget();
    });
  }

  /** Sends a clean end, and resolves once the kernel has it. */
  async close(): Promise<void> {
    const destroy = () => {
      clearTimeout(timer);
      const reason = new SocketError("the socket is closed");
      for (const link of [this.#tcp, ...this.#tls]) link.destroy(reason);
    };
    const timer = setTimeout(destroy, LINGER);
    try {
      await this.#top.end();
    } finally {
      // RFC 9112, section 9.6: late bytes, such as a TLS ticket, would draw an RST from a closed
      // descriptor, and that drops what the peer has yet to receive.
      this.#discardInput().then(destroy, destroy);
    }
  }

  reset(reason: Error): void {
    this.#tcp.reset(reason);
    for (const link of this.#tls) link.destroy(reason);
  }

  get #top(): Link {
    return this.#tls.at(-1) ?? this.#tcp;
  }

  /** `steps` resolves with the protocol that ALPN chose. */
  async #opening(steps: () => Promise<string | null>): Promise<Opened> {
    const { openTimeout, proxy } = this.#settings;
    const timer = setTimeout(() => {
      const error = new Error(`no answer within ${openTimeout} ms`);
      this.reset(Object.assign(error, { code: "ETIMEDOUT" }));
    }, openTimeout);
    try {
      const alpn = await steps();
      // Behind a proxy, our own address is not the one that the target sees.
      const localAddress = proxy ? null : this.#tcp.localAddress;
      const info = { remoteAddress: this.target.authority, localAddress, alpn };
      return { link: this.#top, info };
    } finally {
      clearTimeout(timer);
    }
  }

  async #reachTarget(): Promise<void> {
    const { proxy, proxyTrust } = this.#settings;
    try {
      await this.#tcp.connected();
      if (!proxy) return;
      if (proxy.tls) {
        await this.#addTls({ name: proxy.endpoint.host, alpn: ["http/1.1"], trust: proxyTrust });
      }
      await openTunnel(this.#top, proxy, this.target);
    } catch (error) {
      const route = proxy ? ` through the proxy ${proxy.endpoint.authority}` : "";
      throw explain(`cannot connect to ${this.target.authority}${route}`, error);
    }
  }

  async #secureTarget(): Promise<string | null> {
    const { sni: name = this.target.host, alpn } = this.#options;
    try {
      return (await this.#addTls({ name, alpn, trust: this.#settings.trust })).alpn;
    } catch (error) {
      throw explain(`the TLS handshake with ${this.target.authority} failed`, error);
    }
  }

  async #addTls(handshake: Handshake): Promise<TlsLink> {
    const link = new TlsLink(this.#top, handshake);
    this.#tls.push(link);
    await link.secured();
    return link;
  }

  async #discardInput(): Promise<void> {
    while (await this.#tcp.read());
  }
}
