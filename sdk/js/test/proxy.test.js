// How a real farspan proxy's refusals and settings reach the caller.

import assert from "node:assert/strict";
import { after, before, describe, test } from "node:test";
import { Connect } from "farspan";
import { ask } from "./scenarios/io.js";
import { makeCertificates } from "./support/certificates.js";
import { failure } from "./support/failure.js";
import { startFarspan } from "./support/farspan.js";
import { refusingAddress } from "./support/listen.js";
import { startPeer } from "./support/peers.js";
import { run, Scope } from "./support/scratch.js";

describe("a farspan proxy", { timeout: 120_000 }, () => {
  const scope = new Scope();
  let certificates, http, https, echo;
  before(async () => {
    certificates = await makeCertificates(scope);
    http = await startFarspan(scope, "http", certificates);
    https = await startFarspan(scope, "https", certificates);
    echo = (await startPeer(scope, "echo")).address;
  });
  after(() => scope.stop());

  const open = (settings, address) => () => new Connect(settings).connect(address).opened;

  test("a target's refusal is told in the proxy's words", async () => {
    const error = await failure(open({ proxy: http }, await refusingAddress(scope)));
    assert.deepEqual([error.proxy.status, error.proxy.error], [502, "connection_refused"]);
    assert.match(error.message, /502 connection_refused at \S+/);
  });

  test("a wrong or missing secret is a 407", async () => {
    for (const login of ["ci:wrong-s3cret@", ""]) {
      const error = await failure(open({ proxy: http.replace("ci:s3cret@", login) }, echo));
      assert.equal(error.proxy.status, 407);
    }
  });

  test("a target outside the policy is prohibited", async () => {
    const { address } = await startPeer(scope, "echo", certificates, "127.0.0.2");
    assert.equal((await failure(open({ proxy: http }, address))).proxy.status, 502);
  });

  test("an IPv6 target is reached", async () => {
    const { address } = await startPeer(scope, "echo", certificates, "::1");
    const socket = new Connect({ proxy: http }).connect(address);
    assert.equal(await ask(socket, "six\n"), "six\n");
    await socket.close();
  });

  test("an https proxy that is not trusted is refused", async () => {
    const error = await failure(open({ proxy: https }, echo));
    assert.equal(error.code, "UNABLE_TO_VERIFY_LEAF_SIGNATURE");
  });

  test("proxyCa vouches for the proxy and not for the target", async () => {
    const { address } = await startPeer(scope, "tlsEcho", certificates);
    const { connect } = new Connect({ proxy: https, proxyCa: certificates.ca });
    const error = await failure(() => connect(address, { secureTransport: "on" }).opened);
    assert.match(error.message, /the TLS handshake with .* failed/);
  });

  test("the default connect follows the environment", async () => {
    const program = `import { connect } from "farspan";
      try {
        const socket = connect(process.argv[1]);
        console.log((await socket.opened).localAddress ? "direct" : "proxied");
        await socket.close();
      } catch (error) {
        console.log(error.message);
      }`;
    const args = ["--input-type=module", "--eval", program, echo];
    const cwd = new URL(".", import.meta.url);
    const under = async (env) => (await run(process.execPath, args, { cwd, env })).stdout.trim();

    assert.equal(await under({ FARSPAN_PROXY: "", FARSPAN_CA: "" }), "direct");
    assert.equal(await under({ FARSPAN_PROXY: https, FARSPAN_CA: certificates.caFile }), "proxied");
    const separate = {
      FARSPAN_PROXY: https.replace(":s3cret", ""),
      FARSPAN_PROXY_SECRET: "s3cret",
      FARSPAN_PROXY_CA: certificates.caFile,
    };
    assert.equal(await under(separate), "proxied");
    const bearer = { ...separate, FARSPAN_PROXY: https.replace("ci:s3cret@", "") };
    assert.equal(await under(bearer), "proxied");
    assert.match(await under({ FARSPAN_PROXY: "nonsense" }), /FARSPAN_PROXY\) must be/);
    assert.match(await under({ FARSPAN_CA: "absent.pem" }), /cannot read .* FARSPAN_CA/);
  });
});
