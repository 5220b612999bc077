// Temporary folders and child processes. Each lasts until the `stop` of its `Scope`.

import { execFile, spawn } from "node:child_process";
import { mkdtemp, rm } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { promisify } from "node:util";

export const run = promisify(execFile);

export class Scope {
  #cleanups = [];

  /** A scope that stops when the test `t` ends. */
  static of(t) {
    const scope = new Scope();
    t.after(() => scope.stop());
    return scope;
  }

  defer(cleanup) {
    this.#cleanups.push(cleanup);
  }

  async stop() {
    while (this.#cleanups.length > 0) await this.#cleanups.pop()();
  }

  async folder() {
    const path = await mkdtemp(join(tmpdir(), "farspan-js-"));
    this.defer(() => rm(path, { recursive: true, force: true }));
    return path;
  }

  /** Starts a server. `ready(probe)` retries until `probe` answers, or fails with the log. */
  daemon(program, args, { signal = "SIGKILL", ...options } = {}) {
    const child = spawn(program, args, { stdio: ["ignore", "ignore", "pipe"], ...options });
    let log = "";
    let running = true;
    child.stderr.on("data", (text) => (log += text));
    child.on("error", (error) => (log += error.message));
    const gone = new Promise((resolve) => child.on("close", resolve)).then(() => (running = false));
    this.defer(() => {
      child.kill(signal);
      return gone;
    });
    const ready = async (probe) => {
      for (let tries = 0; running && tries < 1200; tries++) {
        const answer = await probe().catch(() => undefined);
        if (answer) return answer;
        await sleep(25);
      }
      throw new Error(`${program} did not start:\n${log}`);
    };
    return { child, ready };
  }
}
