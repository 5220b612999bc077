// A TLS client over any link. A read ends cleanly only after the peer's close_notify.
//
// Node.js takes any end of the transport for a clean one. So the ciphertext passes through a
// stream of ours, which keeps that end from Node.js until it is known what came before it.

import { isIP } from "node:net";
import { Duplex } from "node:stream";
import { connect, type SecureContext, type TLSSocket } from "node:tls";
import { Link } from "./link.js";

export interface Handshake {
  /** The name or IP address that the certificate must be for. */
  readonly name: string;
  readonly alpn: readonly string[];
  readonly trust: SecureContext | undefined;
}

export class TlsLink extends Link<TLSSocket> {
  readonly #wire: Wire;
  #secured: true | undefined;

  constructor(lower: Link, { name, alpn, trust }: Handshake) {
    const wire = new Wire(lower);
    super(
      connect({
        socket: wire,
        host: name,
        // RFC 6066, section 3: no IP address, and no final dot.
        servername: isIP(name) ? undefined : name.replace(/\.$/, ""),
        ALPNProtocols: alpn.length > 0 ? [...alpn] : undefined,
        secureContext: trust,
        // Stated, so that NODE_TLS_REJECT_UNAUTHORIZED cannot turn it off.
        rejectUnauthorized: true,
      }),
    );
    this.#wire = wire;
    wire.on("dry", () => this.wake());
    wire.on("broken", (error: Error) => this.fail(error));
    this.stream.once("secureConnect", () => {
      this.#secured = true;
      this.wake();
    });
  }

  async secured(): Promise<void> {
    await this.until(() => {
      if (!this.#secured) this.starved();
      return this.#secured;
    });
  }

  get alpn(): string | null {
    return this.stream.alpnProtocol || null;
  }

  protected override starved(): void {
    const { ending } = this.#wire;
    if (!ending) return;
    // A close_notify that has been decrypted takes some ticks to become the stream's end.
    setImmediate(() => {
      const waiting = this.stream.readableLength + this.#wire.readableLength > 0;
      if (!this.#secured || !(waiting || this.stream.readableEnded)) this.fail(ending);
    });
  }
}

/** The ciphertext. It emits "dry" when no more will come, and "broken" when none can be sent. */
class Wire extends Duplex {
  /** What to report if the bytes so far hold no close_notify. */
  ending: Error | undefined;
  readonly #lower: Link;

  constructor(lower: Link) {
    super({ allowHalfOpen: true, readableHighWaterMark: 0 });
    this.#lower = lower;
  }

  override _read(): void {
    const dry = (ending: unknown) => {
      this.ending = ending as Error;
      this.emit("dry");
    };
    this.#lower.read().then((chunk) => {
      if (chunk) this.push(chunk);
      else dry(truncated());
    }, dry);
  }

  override _write(chunk: Buffer, _encoding: string, done: () => void): void {
    this.#lower.write(chunk).then(done, (error: unknown) => this.emit("broken", error));
  }

  override _final(done: () => void): void {
    this.#lower.end().then(done, (error: unknown) => this.emit("broken", error));
  }
}

function truncated(): Error {
  const error = new Error("the peer closed the connection without ending TLS");
  return Object.assign(error, { code: "ERR_TLS_TRUNCATED" });
}
