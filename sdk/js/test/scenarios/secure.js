// Scenarios of TLS, from the start and by `startTls()`.

import { halfCloses, reset } from "./endings.js";
import { ask, attempt, bytes, fate, receive, send } from "./io.js";
import { backpressure } from "./plain.js";

const ON = { secureTransport: "on" };
const STARTTLS = { secureTransport: "starttls" };

export const secure = [
  {
    name: "TLS carries a write made before the handshake",
    peer: "tlsEcho",
    async run(connect, address) {
      const socket = connect(address, ON);
      const line = await ask(socket, "secret\n");
      await socket.close();
      return line;
    },
    expect: "secret\n",
  },
  {
    name: "an untrusted certificate fails the socket",
    peer: "tlsStranger",
    async run(connect, address) {
      const socket = connect(address, ON);
      return Promise.all([socket.opened, ask(socket, "secret\n"), socket.closed].map(fate));
    },
    expect: ["rejected", "rejected", "rejected"],
  },
  {
    name: "sni and alpn reach the server",
    peer: "tlsNamer",
    async run(connect, address) {
      const socket = connect(address, { ...ON, sni: "peer.test", alpn: ["a", "b"] });
      return { alpn: (await socket.opened).alpn ?? null, sni: await receive(socket) };
    },
    expect: { alpn: "b", sni: "peer.test" },
    workerd: { why: "it ignores both, against the draft", expect: { alpn: null, sni: "false" } },
  },
  {
    name: "the certificate must be for the name in sni",
    peer: "tlsNamer",
    run: (connect, address) => fate(receive(connect(address, { ...ON, sni: "other.test" }))),
    expect: "rejected",
    workerd: { why: "it ignores sni, against the draft", expect: "resolved" },
  },
  {
    name: "what is written just before close arrives, over TLS",
    peer: "tlsWitness",
    async run(connect, address) {
      const socket = connect(address, ON);
      await send(socket, "bye");
      await receive(socket, (text) => text !== "");
      return fate(socket.close());
    },
    expect: "resolved",
    saw: { text: "bye", ending: "end" },
  },
  {
    name: "startTls moves the connection to a new socket",
    peer: "startTls",
    async run(connect, address) {
      const socket = connect(address, STARTTLS);
      const plain = await ask(socket, "STARTTLS\n");
      const tls = socket.startTls();
      await tls.opened;
      const old = { closed: await fate(socket.closed), write: await fate(send(socket, "x")) };
      const line = await ask(tls, "secret\n");
      const again = [attempt(() => socket.startTls()), attempt(() => tls.startTls())];
      await tls.close();
      return { plain, line, old, again, upgraded: [socket.upgraded, tls.upgraded] };
    },
    expect: {
      plain: "go\n",
      line: "secret\n",
      old: { closed: "resolved", write: "rejected" },
      again: ["TypeError", "TypeError"],
      upgraded: [true, false],
    },
  },
  {
    name: "startTls sends the queued plain writes first",
    peer: "startTlsUnasked",
    async run(connect, address) {
      const socket = connect(address, STARTTLS);
      const writer = socket.writable.getWriter();
      const writes = ["START", "TLS\n"].map((text) => fate(writer.write(bytes(text))));
      writer.releaseLock();
      const tls = socket.startTls();
      const line = await ask(tls, "secret\n");
      await tls.close();
      return [...(await Promise.all(writes)), line];
    },
    expect: ["resolved", "resolved", "secret\n"],
  },
  {
    name: "plain bytes left unread at startTls fail the handshake",
    peer: "injector",
    run: (connect, address) => fate(ask(connect(address, STARTTLS).startTls(), "secret\n")),
    expect: "rejected",
  },
  {
    name: "startTls throws unless the socket was made for it",
    peer: "tlsEcho",
    async run(connect, address) {
      const sockets = [connect(address), connect(address, ON)];
      await Promise.all(sockets.map((socket) => socket.opened));
      const outcomes = sockets.map((socket) => attempt(() => socket.startTls()));
      await Promise.all(sockets.map((socket) => socket.close()));
      return outcomes;
    },
    expect: ["TypeError", "TypeError"],
  },
  reset("a reset under TLS is an error", "tlsCutter", ON),
  reset("an end without close_notify is an error", "tlsTruncator", ON),
  ...halfCloses("TLS", "tlsCounter", "tlsListener", ON),
  ...backpressure("TLS", "tlsSource", "tlsSink", ON),
];
