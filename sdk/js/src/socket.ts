// A socket's life. It ends once: closed, failed, or handed on to the socket of `startTls()`.

import type { ReadableStream, WritableStream } from "node:stream/web";
import type { Connection, Opened } from "./connection.js";
import { Deferred } from "./deferred.js";
import { explain, SocketError } from "./error.js";
import { Inbound } from "./inbound.js";
import type { Link } from "./link.js";
import type { Options } from "./options.js";
import { Outbound, type Chunk } from "./outbound.js";

export interface SocketInfo {
  /** The target, as `host:port`. */
  remoteAddress: string;
  /** Our own end, as `host:port`. Null behind a proxy. */
  localAddress: string | null;
  /** The protocol that the server chose from `alpn`. */
  alpn: string | null;
}

/** "flushing" is after the peer's end without `allowHalfOpen`, while earlier writes go out. */
type State = "opening" | "open" | "flushing" | "upgraded" | "closed";

/** A TCP connection as a pair of streams. `connect` makes one. */
export class Socket {
  readonly #connection: Connection;
  readonly #options: Options;
  readonly #inbound: Inbound;
  readonly #outbound: Outbound;
  readonly #link = new Deferred<Link>();
  readonly #opened = new Deferred<SocketInfo>();
  readonly #closed = new Deferred<undefined>();
  #state: State = "opening";
  #failure: SocketError | undefined;
  #openDirections = 2;

  /** @internal */
  constructor(connection: Connection, opening: Promise<Opened>, options: Options) {
    this.#connection = connection;
    this.#options = options;
    const failed = (error: unknown) => this.#fail(error);
    const ended = () => this.#directionEnded();
    this.#outbound = new Outbound(this.#link.promise, { failed, ended });
    this.#inbound = new Inbound(this.#link.promise, {
      failed,
      // A turn of the loop lets a pipe from `readable` to `writable` finish by itself.
      ended: options.allowHalfOpen ? ended : () => setImmediate(() => void this.#followPeer()),
    });
    opening.then(({ link, info }) => {
      if (this.#state === "opening") this.#state = "open";
      this.#link.resolve(link);
      this.#opened.resolve(info);
    }, failed);
  }

  /** The peer's bytes. It ends when the peer finishes, and errors if the connection breaks. */
  get readable(): ReadableStream<Uint8Array> {
    return this.#inbound.stream;
  }

  /** Bytes for the peer. Closing it half-closes the connection; aborting it resets it. */
  get writable(): WritableStream<Chunk> {
    return this.#outbound.stream;
  }

  /** Resolves when the target has accepted, and the TLS handshake, if any, is done. */
  get opened(): Promise<SocketInfo> {
    return this.#opened.promise;
  }

  /** Resolves at a clean end, and rejects with a `SocketError` at any other. */
  get closed(): Promise<undefined> {
    return this.#closed.promise;
  }

  /** Whether `startTls()` has taken the connection from this socket. */
  get upgraded(): boolean {
    return this.#state === "upgraded";
  }

  /** Closes both directions, and returns `closed`. Unfinished writes make it a reset. */
  close(reason?: unknown): Promise<undefined> {
    if (this.#state === "closed" || this.#state === "upgraded") return this.closed;
    const clean = this.#state !== "opening" && this.#outbound.flushed;
    const error = new SocketError("the socket is closed");
    this.#state = "closed";
    this.#opened.reject(reason ?? error);
    this.#link.reject(error);
    this.#inbound.close();
    this.#outbound.error(reason ?? error);
    const done = () => this.#closed.resolve(undefined);
    if (clean) {
      // The caller wants nothing more of the peer, so it is no failure if that has gone.
      this.#connection.close().then(done, done);
    } else {
      this.#connection.reset(error);
      done();
    }
    return this.closed;
  }

  /** Returns a socket that speaks TLS on this connection, after the writes made so far. */
  startTls(): Socket {
    if (this.#options.secureTransport !== "starttls") {
      throw new SocketError('startTls() needs a plain socket with secureTransport "starttls"');
    }
    if (this.#state !== "opening" && this.#state !== "open") {
      throw new SocketError(`startTls() cannot be called on a socket that is ${this.#state}`);
    }
    this.#state = "upgraded";
    const error = new SocketError("the socket is upgraded; use the one that startTls() returned");
    this.#inbound.error(error);
    const opening = this.#connection.upgrade(this.#handOver(error));
    return new Socket(this.#connection, opening, { ...this.#options, secureTransport: "on" });
  }

  async #handOver(reason: SocketError): Promise<void> {
    await Promise.all([this.#outbound.seal(reason), this.#link.promise]);
    if (this.#failure) throw this.#failure;
    this.#outbound.error(reason);
    this.#closed.resolve(undefined);
  }

  async #followPeer(): Promise<void> {
    if (this.#state !== "open") return;
    this.#state = "flushing";
    const error = new SocketError("the peer has finished; set allowHalfOpen to write after that");
    await this.#outbound.seal(error);
    this.#outbound.close(error);
    this.#finish();
  }

  #directionEnded(): void {
    this.#openDirections -= 1;
    if (this.#openDirections === 0) this.#finish();
  }

  #finish(): void {
    if (this.#state !== "open" && this.#state !== "flushing") return;
    this.#state = "closed";
    // Both sides have said all they had. A peer that has gone by now misses only our end.
    const done = () => this.#closed.resolve(undefined);
    this.#connection.close().then(done, done);
  }

  #fail(cause: unknown): SocketError {
    const error = explain(`the connection to ${this.#connection.target.authority} broke`, cause);
    if (this.#state === "closed") return this.#failure ?? error;
    if (this.#state !== "upgraded") this.#state = "closed";
    this.#failure = error;
    this.#connection.reset(error);
    this.#link.reject(error);
    this.#opened.reject(error);
    this.#closed.reject(error);
    this.#inbound.error(error);
    this.#outbound.error(error);
    return error;
  }
}
