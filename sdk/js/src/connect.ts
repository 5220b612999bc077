// The ways to make a socket. A call chooses the target; only the set-up chooses route and trust.

import { parseAddress, type AnySocketAddress } from "./address.js";
import { Connection } from "./connection.js";
import { parseOptions, type SocketOptions } from "./options.js";
import { parseSettings, readEnvironment, type ConnectOptions, type Settings } from "./settings.js";
import { Socket } from "./socket.js";

/** Makes sockets that share a proxy and trust settings. It does not read the environment. */
export class Connect {
  readonly #settings: Settings;

  constructor(options: ConnectOptions = {}) {
    this.#settings = parseSettings(options);
  }

  /** Returns a socket that is still opening. It stays bound when passed around by itself. */
  readonly connect = (address: AnySocketAddress, options?: SocketOptions): Socket => {
    const target = parseAddress(address);
    const parsed = parseOptions(options);
    const connection = new Connection(target, parsed, this.#settings);
    return new Socket(connection, connection.open(), parsed);
  };
}

let fromEnvironment: Connect | undefined;

/** Returns a socket that is still opening. The first call reads the `FARSPAN_*` variables. */
export function connect(address: AnySocketAddress, options?: SocketOptions): Socket {
  fromEnvironment ??= new Connect(readEnvironment());
  return fromEnvironment.connect(address, options);
}
