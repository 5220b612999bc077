// Bad addresses, options and settings throw before anything is dialled.

import assert from "node:assert/strict";
import { test } from "node:test";
import { inspect } from "node:util";
import { Connect } from "farspan";
import { failure } from "./support/failure.js";
import { refusingAddress } from "./support/listen.js";
import { Scope } from "./support/scratch.js";

/** Whatever slipped through would go to a closed port on loopback. */
async function fenced(t) {
  return new Connect({ proxy: `http://${await refusingAddress(Scope.of(t))}` });
}

test("a malformed address throws", async (t) => {
  const { connect } = await fenced(t);
  const hosts = ["", "a b", "a\r\nX: y", "a\n", "a\tb", "a\0", "a/b", "a@b", "a%0d", "a..b", "[a]"];
  hosts.push("::1%x", "a\u2028b", "a\uff0fb", "x".repeat(64), "x.".repeat(130) + "x");
  for (const address of [
    ...hosts.flatMap((hostname) => [{ hostname, port: 80 }, `${hostname}:80`]),
    ...[0, 65536, 1.5, NaN, "80 HTTP/1.1", undefined].map((port) => ({ hostname: "a", port })),
    ...["a", "a:", "a:0", "a:80\n", "a:80/", "::1:80", "tcp://ci:s3cret@a:80", null, 80, {}],
  ]) {
    assert.match((await failure(() => connect(address))).message, /address/, inspect(address));
  }
});

test("a malformed option throws", async (t) => {
  const { connect } = await fenced(t);
  const tls = [{ sni: "" }, { sni: "::1" }, { sni: "a b" }, { alpn: "h2" }, { alpn: [""] }];
  tls.push({ alpn: ["x".repeat(256)] });
  for (const options of [
    { secureTransport: true },
    { sni: "a.test" },
    { alpn: ["h2"] },
    ...tls.map((options) => ({ secureTransport: "on", ...options })),
  ]) {
    await failure(() => connect("a.test:1", options));
  }
});

test("a malformed setting throws, without its secret", async () => {
  const proxies = [
    "",
    "ci:s3cret@a.test:1",
    "socks5://ci:s3cret@a.test:1",
    "http://ci:s3cret@",
    "http://ci:s3cret@a.test:0",
    "http://ci:s3cret%zz@a.test",
    "http://ci:1/s3cret@a.test",
    "http://ci:1#s3cret@a.test",
    "http://c%3Ai:s3cret@a.test",
  ];
  for (const settings of [
    ...proxies.map((proxy) => ({ proxy })),
    { proxy: "http://a.test", proxySecret: "s3cret\r\nX: y" },
    ...["", "ca.pem"].flatMap((pem) => [{ ca: pem }, { proxyCa: pem }]),
    ...[0, NaN, 2 ** 31].map((openTimeout) => ({ openTimeout })),
  ]) {
    await failure(() => new Connect(settings));
  }
});

test("printing a Connect or a socket shows no secret", async (t) => {
  const host = new Connect({ proxy: `http://ci:s3cret@${await refusingAddress(Scope.of(t))}` });
  const socket = host.connect("a.test:1");
  assert.doesNotMatch(inspect([host, socket], { depth: null, showHidden: true }), /s3cret/);
  await socket.close();
});
