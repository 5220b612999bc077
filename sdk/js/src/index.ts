// The package's public names.

export type { AnySocketAddress, SocketAddress } from "./address.js";
export { Connect, connect } from "./connect.js";
export { SocketError, type ProxyRefusal } from "./error.js";
export type { SecureTransportKind, SocketOptions } from "./options.js";
export type { ConnectOptions } from "./settings.js";
export type { Socket, SocketInfo } from "./socket.js";
