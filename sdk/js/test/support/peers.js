// The servers that scenarios talk to. Each may report once what it saw.

import { finished } from "node:stream";
import { TLSSocket } from "node:tls";
import { BULK } from "../scenarios/io.js";
import { listen, refusingAddress } from "./listen.js";

const peers = {
  echo: (socket) => socket.pipe(socket),
  silent: () => {},

  /** Answers only after the client's end. */
  counter(socket) {
    let count = 0;
    socket.on("data", (chunk) => (count += chunk.length));
    finished(socket, { writable: false }, () => socket.end(String(count)));
  },

  /** Finishes first, and listens on. */
  listener(socket, { report }) {
    socket.end("hello");
    record(socket, report);
  },

  /** Acknowledges each chunk, and reports how the client ended. */
  witness(socket, { report }) {
    socket.on("data", () => socket.write("k"));
    record(socket, report);
  },

  resetter: (socket) => socket.once("data", () => socket.resetAndDestroy()),

  /** Sends its bytes and its RST in one turn of the loop, so that they arrive together. */
  cutter: (socket, { tcp = socket }) =>
    socket.once("data", () => socket.write("partial", () => tcp.resetAndDestroy())),

  /** Sends `BULK` bytes on the first connection, and tells its progress on the second. */
  async source(socket, { index, shared }) {
    shared.sent ??= 0;
    if (index > 0) return socket.on("data", () => socket.write(`${shared.sent}\n`));
    const block = Buffer.alloc(1 << 20);
    for (; shared.sent < BULK; shared.sent += block.length) {
      await new Promise((resolve) => socket.write(block, resolve));
    }
    socket.end();
  },

  /** Reads the first connection only after the second, an echo, has ended. */
  sink(socket, { index, shared }) {
    if (index === 0) shared.stalled = socket;
    else socket.on("end", () => peers.counter(shared.stalled)).pipe(socket);
  },

  tlsEcho: secured("echo"),
  tlsCounter: secured("counter"),
  tlsListener: secured("listener"),
  tlsWitness: secured("witness"),
  tlsCutter: secured("cutter"),
  tlsSource: secured("source"),
  tlsSink: secured("sink"),
  tlsStranger: secured("echo", "stranger"),
  tlsTruncator: secured("truncator"),
  tlsNamer: secured("namer"),

  /** Sends a FIN with no close_notify before it. */
  truncator: (socket, { tcp }) =>
    socket.once("data", () => socket.write("partial", () => tcp.destroy())),
  namer: (socket) => socket.end(String(socket.servername)),

  /** Takes one plain line, agrees, and echoes in TLS. */
  startTls: (socket, context) =>
    socket.once("data", () => socket.write("go\n", () => peers.tlsEcho(socket, context))),

  /** Takes exactly one plain line, and echoes in TLS without a word. */
  startTlsUnasked(socket, context) {
    socket.on("readable", function takeLine() {
      if (socket.read("STARTTLS\n".length) === null) return;
      socket.off("readable", takeLine);
      peers.tlsEcho(socket, context);
    });
  },

  /** Slips in plain bytes where the handshake belongs. */
  injector(socket, context) {
    socket.write("injected plain text\n", () => peers.tlsEcho(socket, context));
  },
};

function secured(name, identity = "server") {
  return (tcp, context) => {
    const options = { isServer: true, ALPNProtocols: ["b"], ...context.certificates[identity] };
    const socket = new TLSSocket(tcp, options);
    socket.on("error", () => {});
    // Node.js drops the close_notify of an `end` made while the handshake's last write is out.
    socket.once("secure", () => setImmediate(() => peers[name](socket, { ...context, tcp })));
  };
}

function record(socket, report) {
  let text = "";
  socket.on("data", (chunk) => (text += chunk));
  socket.on("end", () => {
    report({ text, ending: "end" });
    socket.end();
  });
  socket.on("error", () => report({ text, ending: "reset" }));
}

export async function startPeer(scope, name, certificates, host) {
  if (name === "nobody") return { address: await refusingAddress(scope) };
  let report;
  const saw = new Promise((resolve) => (report = resolve));
  const context = { certificates, report, shared: {} };
  const serve = (socket, index) => peers[name](socket, { ...context, index });
  return { address: await listen(scope, serve, host), saw };
}
