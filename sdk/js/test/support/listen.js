// Loopback listeners, on ports from the kernel.

import { once } from "node:events";
import { connect, createServer } from "node:net";

/** Returns `host:port`. `serve` gets each connection, and the number of those before it. */
export async function listen(scope, serve, host = "127.0.0.1") {
  const sockets = [];
  const server = createServer({ allowHalfOpen: true, noDelay: true }, (socket) => {
    socket.on("error", () => {});
    serve(socket, sockets.push(socket) - 1);
  });
  await once(server.listen(0, host), "listening");
  scope.defer(() => {
    for (const socket of sockets) socket.destroy();
    server.close();
  });
  return `${host.includes(":") ? `[${host}]` : host}:${server.address().port}`;
}

/** An address that refuses. A client holds its port, so that no listener can be given it. */
export async function refusingAddress(scope) {
  const [host, port] = (await listen(scope, () => {})).split(":");
  const holder = connect({ host, port, localAddress: host }).on("error", () => {});
  await once(holder, "connect");
  scope.defer(() => holder.destroy());
  return `${host}:${holder.localPort}`;
}
