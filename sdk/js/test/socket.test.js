// What this package promises beyond the draft, so that workerd is no measure of it.

import assert from "node:assert/strict";
import { after, before, describe, test } from "node:test";
import { Connect } from "farspan";
import { ask, BULK, bytes, receive, send } from "./scenarios/io.js";
import { makeCertificates } from "./support/certificates.js";
import { failure } from "./support/failure.js";
import { listen } from "./support/listen.js";
import { startPeer } from "./support/peers.js";
import { run, Scope } from "./support/scratch.js";

const ON = { secureTransport: "on" };
const STARTTLS = { secureTransport: "starttls" };

describe("a socket", { timeout: 120_000 }, () => {
  const scope = new Scope();
  let certificates;
  before(async () => (certificates = await makeCertificates(scope)));
  after(() => scope.stop());

  async function dial(name, options, settings) {
    const { address, saw } = await startPeer(scope, name, certificates);
    const { connect } = new Connect({ ca: certificates.ca, ...settings });
    return { socket: connect(address, options), saw };
  }

  test("every part fails with the one error, which has the system's code", async () => {
    const { socket } = await dial("nobody");
    const error = await failure(() => socket.opened);
    assert.equal(error.code, "ECONNREFUSED");
    for (const part of [() => socket.closed, () => receive(socket), () => send(socket, "x")]) {
      assert.equal(await failure(part), error);
    }
  });

  test("a reset behind bytes is an error after a half-close too", async () => {
    const cut = (peer) =>
      peer.resume().on("end", () => peer.write("x", () => peer.resetAndDestroy()));
    const socket = new Connect().connect(await listen(scope, cut));
    await socket.writable.close();
    await failure(() => receive(socket));
  });

  for (const [transport, options] of Object.entries({ TCP: {}, TLS: ON })) {
    const peer = (name) => (options === ON ? `tls${name}` : name.toLowerCase());

    test(`close with a write under way is a reset, over ${transport}`, async () => {
      const { socket, saw } = await dial(peer("Witness"), options);
      await send(socket, "x");
      await receive(socket, Boolean);
      const write = socket.writable.getWriter().write(bytes("lost"));
      const read = socket.readable.getReader().read();
      socket.close("enough");
      await assert.rejects(write);
      assert.equal((await read).done, true);
      assert.deepEqual(await saw, { text: "x", ending: "reset" });
    });

    test(`abort does not wait for a peer that never reads, over ${transport}`, async () => {
      const { socket } = await dial(peer("Sink"), options);
      await send(socket, "x");
      const writer = socket.writable.getWriter();
      const write = failure(() => writer.write(new Uint8Array(BULK)));
      assert.ok(writer.desiredSize < 0);
      await writer.abort("why");
      await write;
      assert.equal((await failure(() => socket.closed)).cause, "why");
    });

    test(`closing writable before anything else is a clean end, over ${transport}`, async () => {
      const { socket } = await dial(peer("Counter"), { ...options, allowHalfOpen: true });
      await socket.writable.close();
      assert.equal(await receive(socket), "0");
      await socket.closed;
    });

    test(`readable pipes into writable to the end, over ${transport}`, async () => {
      const { socket, saw } = await dial(peer("Listener"), options);
      await socket.readable.pipeTo(socket.writable);
      await socket.closed;
      assert.deepEqual(await saw, { text: "hello", ending: "end" });
    });

    test(`writes queued at the peer's end still go out, over ${transport}`, async () => {
      const { socket, saw } = await dial(peer("Listener"), options);
      const writer = socket.writable.getWriter();
      const writes = Array.from({ length: 16 }, () => writer.write(new Uint8Array(1 << 20)));
      await Promise.all([receive(socket), socket.closed, ...writes]);
      const { text, ending } = await saw;
      assert.deepEqual([text.length, ending], [16 << 20, "end"]);
    });
  }

  test("a chunk that is not bytes fails the socket", async () => {
    const { socket } = await dial("echo");
    await failure(() => socket.writable.getWriter().write(1));
    await failure(() => socket.closed);
  });

  test("a chunk that is read shares its memory with nothing", async () => {
    const { socket } = await dial("tlsEcho", ON);
    await send(socket, "x");
    const { value } = await socket.readable.getReader().read();
    assert.deepEqual([value.constructor, value.buffer.byteLength], [Uint8Array, 1]);
    await socket.close();
  });

  test("a read that waits at startTls takes nothing from the handshake", async () => {
    const { socket } = await dial("startTls", STARTTLS);
    await ask(socket, "STARTTLS\n");
    const read = failure(() => socket.readable.getReader().read());
    await new Promise(setImmediate);
    const tls = socket.startTls();
    await Promise.all([read, socket.close()]);
    assert.equal(await ask(tls, "secret\n"), "secret\n");
    await tls.close();
  });

  test("a failure to open reaches both sockets of startTls", async () => {
    const { socket } = await dial("nobody", STARTTLS);
    const tls = socket.startTls();
    for (const promise of [socket.opened, socket.closed, tls.opened, tls.closed]) {
      assert.equal((await failure(() => promise)).code, "ECONNREFUSED");
    }
  });

  test("a handshake that is never answered runs into the time limit", async () => {
    const direct = (await dial("silent", ON, { openTimeout: 50 })).socket;
    const upgraded = (await dial("silent", STARTTLS, { openTimeout: 50 })).socket.startTls();
    for (const socket of [direct, upgraded]) {
      assert.equal((await failure(() => socket.opened)).code, "ETIMEDOUT");
    }
  });

  test("a handshake that the peer walks out of fails at once", async () => {
    const address = await listen(scope, (peer) => peer.resume().end());
    const error = await failure(() => new Connect().connect(address, ON).opened);
    assert.equal(error.code, "ERR_TLS_TRUNCATED");
  });

  test("ignored failures neither crash a process nor keep it alive", async () => {
    const program = `import { connect } from "farspan";
      const [nobody, silent] = process.argv.slice(1);
      connect(nobody);
      connect(nobody, { secureTransport: "starttls" }).startTls();
      connect(silent).close();
      connect(silent, { secureTransport: "starttls" }).startTls().close();
      const socket = connect(silent);
      await socket.opened;
      socket.close();`;
    const peers = await Promise.all(["nobody", "silent"].map((name) => startPeer(scope, name)));
    const args = ["--input-type=module", "--eval", program, ...peers.map((peer) => peer.address)];
    const cwd = new URL(".", import.meta.url);
    assert.equal((await run(process.execPath, args, { cwd, env: {} })).stderr, "");
  });
});
