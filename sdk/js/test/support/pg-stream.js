// The stream that the `pg` driver wants, over a socket.
// The driver would start TLS with `node:tls`, so it is told `ssl: false` and this does it instead.

import { Duplex } from "node:stream";

/** PostgreSQL's SSLRequest: the length 8, then the code 80877103. */
const SSL_REQUEST = Uint8Array.of(0, 0, 0, 8, 0x04, 0xd2, 0x16, 0x2f);

export class PgStream extends Duplex {
  #connect;
  #socket;
  #reader;
  #writer;
  #secured = new Promise((resolve) => this.once("connect", resolve));

  constructor(connect) {
    super({ allowHalfOpen: false });
    this.#connect = connect;
  }

  setNoDelay() {}

  connect(port, hostname) {
    this.#negotiate({ hostname, port }).then(
      () => this.emit("connect"),
      (error) => this.destroy(error),
    );
  }

  async #negotiate(address) {
    this.#socket = this.#connect(address, { secureTransport: "starttls" });
    await this.#socket.writable.getWriter().write(SSL_REQUEST);
    const { value } = await this.#socket.readable.getReader().read();
    if (new TextDecoder().decode(value) !== "S") throw new Error("the server declined TLS");
    this.#socket = this.#socket.startTls();
    this.#reader = this.#socket.readable.getReader();
    this.#writer = this.#socket.writable.getWriter();
    await this.#socket.opened;
  }

  _read() {
    this.#secured
      .then(() => this.#reader.read())
      .then(
        ({ value, done }) => this.push(done ? null : value),
        (error) => this.destroy(error),
      );
  }

  _write(chunk, _encoding, done) {
    this.#writer.write(chunk).then(() => done(), done);
  }

  _destroy(error, done) {
    this.#socket?.close();
    done(error);
  }
}
