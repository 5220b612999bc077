// The TCP connection at the bottom of every socket. A read ends cleanly only after a FIN.

import { readSync } from "node:fs";
import { connect, type Socket } from "node:net";
import { formatAuthority, type Endpoint } from "./address.js";
import { codeOf } from "./error.js";
import { Link } from "./link.js";

export class TcpLink extends Link<Socket> {
  #connected: true | undefined;

  constructor({ host, port }: Endpoint) {
    super(connect({ host, port, allowHalfOpen: true, noDelay: true }));
    this.stream.once("connect", () => {
      this.#connected = true;
      this.wake();
    });
    this.stream.once("end", () => this.#confirmEnd());
  }

  async connected(): Promise<void> {
    await this.until(() => this.#connected);
  }

  get localAddress(): string | null {
    const { localAddress, localPort } = this.stream;
    return localAddress && localPort ? formatAuthority(localAddress, localPort) : null;
  }

  /** Closes with an RST, so that the peer cannot take what it has for the whole. */
  reset(reason: Error): void {
    const { stream } = this;
    // libuv refuses to reset during a shutdown, and then leaks the descriptor.
    const endingNow = stream.writableEnded && !stream.writableFinished;
    if (this.#connected && !stream.destroyed && !endingNow) stream.resetAndDestroy();
    this.destroy(reason);
  }

  /**
   * When bytes and an RST arrive together, libuv takes the short read and the hang-up for an end
   * of file, and leaves the error in the kernel. One more read fetches it. Node.js has no public
   * way to the descriptor; on Windows there is none, and libuv takes no such short cut.
   */
  #confirmEnd(): void {
    const fd = (this.stream as { _handle?: { fd?: number } | null })._handle?.fd ?? -1;
    if (fd < 0) return;
    try {
      readSync(fd, Buffer.alloc(1));
    } catch (error) {
      if (codeOf(error) !== "EAGAIN") this.fail(error as Error);
    }
  }
}
