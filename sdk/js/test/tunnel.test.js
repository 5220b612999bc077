// The CONNECT exchange, against scripted proxies that do what a sound one would not.

import assert from "node:assert/strict";
import { describe, test } from "node:test";
import { setImmediate as turn } from "node:timers/promises";
import { Connect } from "farspan";
import { receive, send } from "./scenarios/io.js";
import { failure } from "./support/failure.js";
import { listen, refusingAddress } from "./support/listen.js";
import { Scope } from "./support/scratch.js";

const OK = "HTTP/1.1 200 OK\r\n\r\n";

/** A socket through a proxy that hands the request to `answer`, and dials nothing. */
async function through(t, answer, { login = "ci:s3cret@", target = "a.test:1", ...rest } = {}) {
  const serve = (socket) => socket.once("data", (request) => answer(socket, String(request)));
  const proxy = `http://${login}${await listen(Scope.of(t), serve)}`;
  return new Connect({ proxy, ...rest }).connect(target);
}

async function failureOf(...args) {
  const socket = await through(...args);
  return failure(() => socket.opened);
}

describe("the tunnel", { timeout: 120_000 }, () => {
  const quote = (socket, request) => socket.end(OK + request);

  test("the request holds the target and nothing of the caller's bytes", async (t) => {
    for (const [target, authority] of [
      ["Bücher.test:80", "xn--bcher-kva.test:80"],
      [{ hostname: "::1", port: 80 }, "[::1]:80"],
    ]) {
      const socket = await through(t, quote, { login: "", target });
      const [request] = await Promise.all([receive(socket), send(socket, "early")]);
      assert.equal(request, `CONNECT ${authority} HTTP/1.1\r\nHost: ${authority}\r\n\r\n`);
    }
  });

  test("a user makes Basic, and a secret alone makes Bearer", async (t) => {
    const basic = (text) => `Basic ${Buffer.from(text).toString("base64")}`;
    for (const [settings, expected] of [
      [{ login: "c%40i:p%3A%2F%C3%A9%0D%0A@" }, basic("c@i:p:/é\r\n")],
      [{ login: "ci@", proxySecret: "apart" }, basic("ci:apart")],
      [{ login: "ci:inside@", proxySecret: "apart" }, basic("ci:inside")],
      [{ login: "", proxySecret: "apart" }, "Bearer apart"],
    ]) {
      const request = await receive(await through(t, quote, settings));
      assert.equal(/^Proxy-Authorization: (.*)/m.exec(request)[1], expected);
    }
  });

  test("bytes behind the head are kept, however many", async (t) => {
    const body = "\r\n\r\n" + "x".repeat(100_000);
    assert.equal(await receive(await through(t, (socket) => socket.end(OK + body))), body);
  });

  test("interim heads, and a head that comes byte by byte, open the tunnel", async (t) => {
    const answer = "HTTP/1.1 100 Continue\r\n\r\nHTTP/1.0 204\r\nContent-Length: 2\r\n\r\nhello";
    const socket = await through(t, async (socket) => {
      for (const byte of answer) await turn(socket.write(byte));
      socket.end();
    });
    assert.equal(await receive(socket), "hello");
  });

  test("a refusal names the proxy that met the error", async (t) => {
    const head = [
      "HTTP/1.1 504 Gateway Timeout",
      'proxy-status: "exit, east"; details="a \\"b\\"; error=c\x1b"; error=connection_timeout',
      "Proxy-Status: entry; received-status=504",
    ];
    const error = await failureOf(t, (socket) => socket.end(head.join("\r\n") + "\r\n\r\n"));
    assert.deepEqual(error.proxy, {
      status: 504,
      node: "exit, east",
      error: "connection_timeout",
      details: 'a "b"; error=c?',
    });
    assert.match(error.message, /a\.test:1: 504 connection_timeout at exit, east \(a "b"/);
  });

  test("a secret that the proxy quotes back stays out of the error", async (t) => {
    const details = "s3cret Y2k6czNjcmV0";
    const head = `HTTP/1.1 407 s3cret\r\nProxy-Status: s3cret; details="${details}"\r\n\r\n`;
    const error = await failureOf(t, (socket) => socket.end(head));
    assert.equal(error.proxy.details, "*** ***");
  });

  for (const [name, answer, message] of [
    ["a bare refusal", (s) => s.write("HTTP/1.1 503 Busy\r\n\r\n"), /: 503$/],
    ["a change of protocol", (s) => s.write("HTTP/1.1 101 Other\r\n\r\n"), /: 101$/],
    ["an endless head", (s) => s.write("HTTP/1.1 200 " + "x".repeat(20_000)), /longer than/],
    ["a run of interim heads", (s) => s.write("HTTP/1.1 100\r\n\r\n".repeat(2000)), /longer than/],
    ["an echo of the request", (s, request) => s.write(request), /not HTTP/],
    ["half a head", (s) => s.end("HTTP/1.1 200 OK\r\n"), /before it had answered/],
    ["a reset", (s) => s.resetAndDestroy(), /ECONNRESET/],
  ]) {
    test(`${name} fails the socket`, async (t) => {
      assert.match((await failureOf(t, answer)).message, message);
    });
  }

  test("a silent proxy runs into the time limit", async (t) => {
    assert.equal((await failureOf(t, () => {}, { openTimeout: 50 })).code, "ETIMEDOUT");
  });

  test("a proxy that is down is named, and is not bypassed", async (t) => {
    const scope = Scope.of(t);
    const proxy = await refusingAddress(scope);
    const target = await listen(scope, () => {});
    const { connect } = new Connect({ proxy: `http://ci:s3cret@${proxy}` });
    const error = await failure(() => connect(target).opened);
    assert.equal(error.code, "ECONNREFUSED");
    assert.ok(error.message.includes(`through the proxy ${proxy}`));
  });
});
