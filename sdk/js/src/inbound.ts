// A socket's `readable`. It reads only for a waiting reader, so it queues nothing: the peer is
// held back by TCP, and bytes that are unread at `startTls()` can never pass for decrypted ones.

import { ReadableStream, type ReadableStreamDefaultController } from "node:stream/web";
import type { Link } from "./link.js";

export interface InboundEvents {
  /** The reader has reached the peer's clean end. */
  ended(): void;
  failed(error: unknown): void;
}

export class Inbound {
  readonly stream: ReadableStream<Uint8Array>;
  readonly #stopped = new AbortController();
  #controller!: ReadableStreamDefaultController<Uint8Array>;

  constructor(link: Promise<Link>, events: InboundEvents) {
    this.stream = new ReadableStream<Uint8Array>(
      {
        start: (controller) => {
          this.#controller = controller;
        },
        pull: () => this.#pull(link, events),
        cancel: () => this.#stopped.abort(),
      },
      { highWaterMark: 0 },
    );
  }

  /** Ends the stream as cancelling would, even if it is locked. */
  close(): void {
    if (!this.#stopped.signal.aborted) this.#controller.close();
    this.#stopped.abort();
  }

  error(reason: unknown): void {
    this.#controller.error(reason);
    this.#stopped.abort();
  }

  async #pull(link: Promise<Link>, events: InboundEvents): Promise<void> {
    const { signal } = this.#stopped;
    try {
      const chunk = await (await link).read(signal);
      if (signal.aborted) return;
      if (chunk) {
        this.#controller.enqueue(own(chunk));
      } else {
        this.close();
        events.ended();
      }
    } catch (error) {
      if (!signal.aborted) events.failed(error);
    }
  }
}

/** A small Buffer lies in a pool that the whole process shares, which `.buffer` would expose. */
function own(chunk: Buffer): Uint8Array {
  const whole = chunk.byteLength === chunk.buffer.byteLength;
  return whole ? new Uint8Array(chunk.buffer) : new Uint8Array(chunk);
}
