// A socket's `writable`. A write resolves when the kernel has its bytes, and never before.

import { WritableStream, type WritableStreamDefaultController } from "node:stream/web";
import { types } from "node:util";
import { SocketError } from "./error.js";
import type { Link } from "./link.js";

/** A string is sent as UTF-8. */
export type Chunk = ArrayBufferView | ArrayBuffer | string;

export interface OutboundEvents {
  /** The writer has closed, and the clean end is sent. */
  ended(): void;
  /** Returns the error for the writer to see. */
  failed(error: unknown): Error;
}

/** Queued bytes at which `writer.ready` starts to wait: the size of one read in libuv. */
const HIGH_WATER_MARK = 64 * 1024;

export class Outbound {
  readonly stream: WritableStream<Chunk>;
  #controller!: WritableStreamDefaultController;
  #accepted = 0;
  #sent = 0;
  #seal: { after: number; reason: Error; reached: () => void } | undefined;

  constructor(link: Promise<Link>, events: OutboundEvents) {
    const attempt = async (step: (link: Link) => Promise<void>) => {
      try {
        await step(await link);
      } catch (error) {
        throw events.failed(error);
      }
    };
    this.stream = new WritableStream<Chunk>(
      {
        start: (controller) => {
          this.#controller = controller;
          // The sink's own `abort` would wait for a write that a stalled peer never lets finish.
          const { signal } = controller as typeof controller & { signal: AbortSignal };
          signal.addEventListener("abort", () => {
            const error = new SocketError("writable was aborted", { cause: signal.reason });
            // Erroring the stream from inside its own abort trips an assertion in Node.js.
            queueMicrotask(() => events.failed(error));
          });
        },
        write: async (chunk) => {
          if (this.#seal && this.#sent >= this.#seal.after) throw this.#seal.reason;
          await attempt((link) => link.write(toBytes(chunk)));
          this.#sent += 1;
          if (this.#sent === this.#seal?.after) this.#seal.reached();
        },
        close: async () => {
          if (this.#seal) return;
          await attempt((link) => link.end());
          events.ended();
        },
      },
      {
        highWaterMark: HIGH_WATER_MARK,
        // The only hook that runs when a write is queued, even on a locked stream.
        size: (chunk) => {
          if (!this.#seal) this.#accepted += 1;
          return Math.max(1, sizeOf(chunk));
        },
      },
    );
  }

  /** Whether the kernel has every byte that was written. */
  get flushed(): boolean {
    return this.#sent === this.#accepted;
  }

  /** Gives the link up. Later writes fail with `reason`; resolves when the earlier are sent. */
  seal(reason: Error): Promise<void> {
    return new Promise((reached) => {
      this.#seal = { after: this.#accepted, reason, reached };
      if (this.flushed) reached();
    });
  }

  /** Closes the stream. Only its writer can close a locked one, so that one gets `reason`. */
  close(reason: Error): void {
    if (this.stream.locked) this.error(reason);
    else this.stream.close().catch(() => undefined);
  }

  error(reason: unknown): void {
    this.#controller.error(reason);
    this.#seal?.reached();
  }
}

function sizeOf(chunk: unknown): number {
  if (typeof chunk === "string") return Buffer.byteLength(chunk);
  return ArrayBuffer.isView(chunk) || types.isAnyArrayBuffer(chunk) ? chunk.byteLength : 0;
}

function toBytes(chunk: unknown): Uint8Array {
  if (typeof chunk === "string") return Buffer.from(chunk);
  if (types.isAnyArrayBuffer(chunk)) return new Uint8Array(chunk);
  if (ArrayBuffer.isView(chunk)) {
    return new Uint8Array(chunk.buffer, chunk.byteOffset, chunk.byteLength);
  }
  throw new SocketError("a chunk must be a string, an ArrayBuffer or a view of one");
}
