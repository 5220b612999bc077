// Scenarios of opening a socket and moving bytes.

import { ask, attempt, BUFFERS, BULK, bytes, dawdle, fate, receive, receiveLine } from "./io.js";

export const plain = [
  {
    name: "writes made before the socket opens arrive in order",
    peer: "echo",
    async run(connect, address) {
      const socket = connect(address);
      const writer = socket.writable.getWriter();
      const writes = ["one ", "", "two\n"].map((text) => writer.write(bytes(text)));
      const line = await receiveLine(socket);
      await Promise.all(writes);
      await socket.close();
      return line;
    },
    expect: "one two\n",
  },
  {
    name: "an address in parts opens, and opened names the target",
    peer: "echo",
    async run(connect, address) {
      const [hostname, port] = address.split(":");
      const socket = connect({ hostname, port: Number(port) });
      const { remoteAddress } = await socket.opened;
      await socket.close();
      return { named: remoteAddress === address, upgraded: socket.upgraded };
    },
    expect: { named: true, upgraded: false },
  },
  {
    name: "strings, buffers and views are all written as bytes",
    peer: "echo",
    async run(connect, address) {
      const socket = connect(address);
      const writer = socket.writable.getWriter();
      await writer.write("a");
      await writer.write(bytes("b").buffer);
      await writer.write(new DataView(bytes("-c\n-").buffer, 1, 2));
      const line = await receiveLine(socket);
      await socket.close();
      return line;
    },
    expect: "abc\n",
  },
  {
    name: "a megabyte comes back unchanged",
    peer: "echo",
    async run(connect, address) {
      const socket = connect(address);
      const text = Array.from({ length: 160_000 }, (_, at) => at).join() + "\n";
      const write = socket.writable.getWriter().write(bytes(text));
      const echoed = await receive(socket, ({ length }) => length >= text.length);
      await write;
      await socket.close();
      return echoed === text;
    },
    expect: true,
  },
  {
    name: "a refused connection fails every part of the socket",
    peer: "nobody",
    async run(connect, address) {
      const socket = connect(address);
      const read = socket.readable.getReader().read();
      const write = socket.writable.getWriter().write(bytes("x"));
      return Promise.all([socket.opened, socket.closed, read, write].map(fate));
    },
    expect: ["rejected", "rejected", "rejected", "rejected"],
  },
  {
    name: "a malformed address or option throws at once",
    peer: "echo",
    run: async (connect, address) => [
      attempt(() => connect("127.0.0.1")),
      attempt(() => connect(`${address}\r\nX: y`)),
      attempt(() => connect(address, { secureTransport: "maybe" })),
    ],
    expect: ["TypeError", "TypeError", "TypeError"],
  },
  {
    name: "sockets do not mix their bytes",
    peer: "echo",
    run: (connect, address) =>
      Promise.all(
        ["a\n", "b\n", "c\n"].map(async (line) => {
          const socket = connect(address);
          const answer = await ask(socket, line);
          await socket.close();
          return answer;
        }),
      ),
    expect: ["a\n", "b\n", "c\n"],
  },
  ...backpressure("TCP", "source", "sink", {}),
];

export function backpressure(transport, source, sink, options) {
  return [
    {
      name: `an idle reader holds the peer back, over ${transport}`,
      peer: source,
      async run(connect, address) {
        const socket = connect(address, options);
        const reader = socket.readable.getReader();
        let read = await reader.read();
        const side = connect(address, options);
        const sent = Number(await dawdle(side));
        await side.close();
        let total = 0;
        for (; !read.done; read = await reader.read()) total += read.value.byteLength;
        return { heldBack: sent < BUFFERS, total };
      },
      expect: { heldBack: true, total: BULK },
    },
    {
      name: `an idle peer holds the writer back, over ${transport}`,
      peer: sink,
      async run(connect, address) {
        const socket = connect(address, { ...options, allowHalfOpen: true });
        await socket.opened;
        let written = 0;
        const writing = (async () => {
          const writer = socket.writable.getWriter();
          const block = new Uint8Array(1 << 20);
          for (; written < BULK; written += block.length) await writer.write(block);
          await writer.close();
        })();
        const side = connect(address, options);
        await dawdle(side);
        const heldBack = written < BUFFERS;
        await side.writable.close();
        await writing;
        const total = Number(await receive(socket));
        await Promise.all([socket.close(), side.close()]);
        return { heldBack, total };
      },
      expect: { heldBack: true, total: BULK },
    },
  ];
}
