// A Node.js stream as promises. Nothing is read until someone asks, beyond the stream's own
// buffer, and after a failure every wait ends with that failure.

import type { Duplex } from "node:stream";

export abstract class Link<Stream extends Duplex = Duplex> {
  protected readonly stream: Stream;
  #failure: Error | undefined;
  #unread: Buffer | undefined;
  #waiters: (() => void)[] = [];

  constructor(stream: Stream) {
    this.stream = stream;
    stream.on("readable", () => this.wake());
    stream.on("end", () => this.wake());
    stream.on("error", (error) => this.fail(error));
  }

  /** The next bytes, or null at a clean end. Takes nothing once `signal` is aborted. */
  read(signal?: AbortSignal): Promise<Buffer | null> {
    return this.until(() => {
      signal?.throwIfAborted();
      const chunk = this.#unread ?? (this.stream.read() as Buffer | null);
      this.#unread = undefined;
      if (chunk) return chunk;
      if (this.#failure) return undefined;
      if (this.stream.readableEnded) return null;
      this.starved();
      return undefined;
    });
  }

  /** Gives back the tail of the last read. */
  unread(bytes: Buffer): void {
    if (bytes.length > 0) this.#unread = bytes;
  }

  /** Resolves once the kernel has the bytes. */
  write(bytes: Uint8Array): Promise<void> {
    return this.#perform((done) => this.stream.write(bytes, done));
  }

  /** Ends the outgoing direction cleanly. */
  async end(): Promise<void> {
    if (!this.stream.writableFinished) await this.#perform((done) => this.stream.end(done));
  }

  destroy(reason: Error): void {
    this.fail(reason);
    this.stream.destroy();
  }

  /** Called when a read finds neither bytes nor an end. */
  protected starved(): void {
    // Most streams have only to wait.
  }

  protected fail(error: Error): void {
    this.#failure ??= error;
    this.wake();
  }

  /** Asks `poll` after each event, until it has an answer or the link has failed. */
  protected async until<T>(poll: () => T | undefined): Promise<T> {
    for (;;) {
      const answer = poll();
      if (answer !== undefined) return answer;
      if (this.#failure) throw this.#failure;
      await new Promise<void>((resolve) => this.#waiters.push(resolve));
    }
  }

  protected wake(): void {
    for (const waiter of this.#waiters.splice(0)) waiter();
  }

  async #perform(start: (done: (error?: Error | null) => void) => void): Promise<void> {
    if (this.#failure) throw this.#failure;
    let finished: true | undefined;
    start((error) => {
      // Node.js reports success for a write that the stream's destruction cut short.
      const failure = this.#failure ?? this.stream.errored ?? error;
      if (failure) this.fail(failure);
      else finished = true;
      this.wake();
    });
    await this.until(() => finished);
  }
}
