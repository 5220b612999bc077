// Runs every scenario on workerd, and on this package by each route.

import assert from "node:assert/strict";
import { after, before, describe, test } from "node:test";
import { Connect } from "farspan";
import { scenarios } from "./scenarios/index.js";
import { makeCertificates } from "./support/certificates.js";
import { startFarspan } from "./support/farspan.js";
import { startPeer } from "./support/peers.js";
import { Scope } from "./support/scratch.js";
import { startWorkerd } from "./support/workerd.js";

const ours = (scheme) => async (scope, certificates) => {
  const proxy = scheme && (await startFarspan(scope, scheme, certificates));
  const { connect } = new Connect({ proxy, ca: certificates.ca });
  return (scenario, address) => scenario.run(connect, address);
};

const runners = {
  workerd: startWorkerd,
  direct: ours(),
  "through an http proxy": ours("http"),
  "through an https proxy": ours("https"),
};

for (const [runner, start] of Object.entries(runners)) {
  describe(runner, () => {
    const scope = new Scope();
    let certificates, play;
    before(async () => {
      certificates = await makeCertificates(scope);
      play = await start(scope, certificates);
    });
    after(() => scope.stop());

    for (const scenario of scenarios) {
      const { expect, saw, why } = { ...scenario, ...(runner === "workerd" && scenario.workerd) };
      test(scenario.name + (why ? ` (differs: ${why})` : ""), { timeout: 30_000 }, async (t) => {
        const peer = await startPeer(Scope.of(t), scenario.peer, certificates);
        assert.deepEqual(await play(scenario, peer.address), expect);
        if (saw) assert.deepEqual(await peer.saw, saw);
      });
    }
  });
}
