// The HTTP/1.1 CONNECT exchange. It takes from the link the response's head and nothing more.

import type { Endpoint } from "./address.js";
import { SocketError } from "./error.js";
import type { Link } from "./link.js";
import type { ProxyServer } from "./proxy.js";
import { describeRefusal, parseRefusal } from "./refusal.js";

/** For all heads together, interim ones included. The limit of Node.js's own HTTP client. */
const HEAD_LIMIT = 16 * 1024;
const HEAD_END = "\r\n\r\n";

export async function openTunnel(link: Link, proxy: ProxyServer, target: Endpoint): Promise<void> {
  const request = [`CONNECT ${target.authority} HTTP/1.1`, `Host: ${target.authority}`];
  if (proxy.authorization) request.push(`Proxy-Authorization: ${proxy.authorization}`);
  await link.write(Buffer.from(request.join("\r\n") + HEAD_END));

  for (let budget = HEAD_LIMIT; ;) {
    const head = await readHead(link, budget);
    budget -= head.length;
    const [statusLine = "", ...fields] = head.toString().split("\r\n");
    const status = Number(/^HTTP\/1\.[01] ([1-5]\d\d)(?: |$)/.exec(statusLine)?.[1]);
    if (!status) throw new Error("its answer is not HTTP/1.1");
    // RFC 9110, section 15.2: a client must pass over interim responses.
    if (status < 200 && status !== 101) continue;
    // RFC 9110, section 9.3.6: any 2xx opens the tunnel, whatever its fields say of a body.
    if (status >= 200 && status < 300) return;
    const refusal = parseRefusal(status, fields, proxy.secrets);
    throw new SocketError(
      `the proxy ${proxy.endpoint.authority} did not connect to ${target.authority}: ` +
        describeRefusal(refusal),
      { proxy: refusal },
    );
  }
}

async function readHead(link: Link, budget: number): Promise<Buffer> {
  let bytes = Buffer.alloc(0);
  while (bytes.length < budget) {
    const chunk = await link.read();
    if (!chunk) throw new Error("it closed the connection before it had answered");
    bytes = Buffer.concat([bytes, chunk]);
    const at = bytes.subarray(0, budget).indexOf(HEAD_END);
    if (at < 0) continue;
    link.unread(bytes.subarray(at + HEAD_END.length));
    return bytes.subarray(0, at + HEAD_END.length);
  }
  throw new Error(`the head of its answer is longer than ${HEAD_LIMIT} bytes`);
}
