// Scenarios of the ways in which a socket ends.

import { bytes, fate, receive, send } from "./io.js";

const acknowledged = (socket) => receive(socket, (text) => text !== "");

export const endings = [
  {
    name: "the peer's end closes the socket",
    peer: "listener",
    async run(connect, address) {
      const socket = connect(address);
      const text = await receive(socket);
      return { text, closed: await fate(socket.closed), write: await fate(send(socket, "late")) };
    },
    expect: { text: "hello", closed: "resolved", write: "rejected" },
    saw: { text: "", ending: "end" },
  },
  {
    name: "the peer's end closes a socket whose writable is locked",
    peer: "listener",
    async run(connect, address) {
      const socket = connect(address);
      const writer = socket.writable.getWriter();
      await writer.write(bytes("early"));
      await receive(socket);
      return { closed: await fate(socket.closed), write: await fate(writer.write(bytes("late"))) };
    },
    expect: { closed: "resolved", write: "rejected" },
    saw: { text: "early", ending: "end" },
  },
  {
    name: "close resolves closed, and the peer sees a clean end",
    peer: "witness",
    async run(connect, address) {
      const socket = connect(address);
      await send(socket, "bye");
      await acknowledged(socket);
      const ends = await Promise.all([socket.close(), socket.closed, socket.close()].map(fate));
      return { ends, write: await fate(send(socket, "late")) };
    },
    expect: { ends: ["resolved", "resolved", "resolved"], write: "rejected" },
    saw: { text: "bye", ending: "end" },
  },
  {
    name: "close returns the closed promise, and ends a waiting read",
    peer: "silent",
    async run(connect, address) {
      const socket = connect(address);
      await socket.opened;
      const read = fate(socket.readable.getReader().read());
      const closing = socket.close();
      await closing;
      return { same: closing === socket.closed, read: await read };
    },
    expect: { same: true, read: "resolved" },
    workerd: {
      why: "it makes a new promise and fails the read, against the draft",
      expect: { same: false, read: "rejected" },
    },
  },
  {
    name: "close before the socket opens rejects opened with the reason",
    peer: "silent",
    async run(connect, address) {
      const socket = connect(address);
      const closed = await fate(socket.close("enough"));
      return { closed, opened: await socket.opened.then(() => "resolved", String) };
    },
    expect: { closed: "resolved", opened: "enough" },
    workerd: {
      why: "it waits for the socket to open, against the draft",
      expect: { closed: "resolved", opened: "resolved" },
    },
  },
  {
    name: "cancelling readable leaves writable working",
    peer: "witness",
    async run(connect, address) {
      const socket = connect(address);
      await socket.opened;
      await socket.readable.cancel();
      await send(socket, "still here");
      return fate(socket.writable.close());
    },
    expect: "resolved",
    saw: { text: "still here", ending: "end" },
  },
  {
    name: "aborting writable resets the connection",
    peer: "witness",
    async run(connect, address) {
      const socket = connect(address);
      await send(socket, "half");
      await acknowledged(socket);
      await socket.writable.abort(new Error("the source broke"));
      return fate(socket.close());
    },
    expect: "rejected",
    saw: { text: "half", ending: "reset" },
    workerd: {
      why: "it sends a clean end, which the draft leaves open",
      expect: "resolved",
      saw: { text: "half", ending: "end" },
    },
  },
  reset("a reset is an error", "resetter", {}),
  reset("a reset right behind some bytes is an error", "cutter", {}),
  ...halfCloses("TCP", "counter", "listener", {}),
];

export function reset(name, peer, options) {
  return {
    name,
    peer,
    async run(connect, address) {
      const socket = connect(address, options);
      await send(socket, "x");
      return { read: await fate(receive(socket)), closed: await fate(socket.closed) };
    },
    expect: { read: "rejected", closed: "rejected" },
    workerd: {
      why: "it resolves closed, as the draft does",
      expect: { read: "rejected", closed: "resolved" },
    },
  };
}

export function halfCloses(transport, counter, listener, options) {
  return [
    {
      name: `the answer arrives after writable has closed, over ${transport}`,
      peer: counter,
      async run(connect, address) {
        const socket = connect(address, options);
        await send(socket, "12345");
        await socket.writable.close();
        return { text: await receive(socket), closed: await fate(socket.closed) };
      },
      expect: { text: "5", closed: "resolved" },
    },
    {
      name: `allowHalfOpen keeps writable after the peer's end, over ${transport}`,
      peer: listener,
      async run(connect, address) {
        const socket = connect(address, { ...options, allowHalfOpen: true });
        const text = await receive(socket);
        await send(socket, "after");
        await socket.writable.close();
        return { text, closed: await fate(socket.close()) };
      },
      expect: { text: "hello", closed: "resolved" },
      saw: { text: "after", ending: "end" },
    },
  ];
}
