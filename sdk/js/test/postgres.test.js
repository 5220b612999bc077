// A real driver and a real database, joined by `startTls()`.

import assert from "node:assert/strict";
import { after, before, describe, test } from "node:test";
import { Connect } from "farspan";
import pg from "pg";
import { makeCertificates } from "./support/certificates.js";
import { startFarspan } from "./support/farspan.js";
import { PgStream } from "./support/pg-stream.js";
import { startPostgres } from "./support/postgres.js";
import { Scope } from "./support/scratch.js";

const QUERY = `select ssl, $1::int + 1 as answer, repeat('x', 1000000) as long
  from pg_stat_ssl where pid = pg_backend_pid()`;

describe("PostgreSQL", { timeout: 120_000 }, () => {
  const scope = new Scope();
  let certificates, database;
  before(async () => {
    certificates = await makeCertificates(scope);
    database = await startPostgres(scope, certificates);
  });
  after(() => scope.stop());

  const clientOf = ({ connect }) =>
    new pg.Client({ ...database, ssl: false, stream: () => new PgStream(connect) });

  for (const scheme of [undefined, "http", "https"]) {
    const route = scheme ? `through an ${scheme} proxy` : "direct";
    test(`a query is answered over STARTTLS, ${route}`, async (t) => {
      const proxy = scheme && (await startFarspan(Scope.of(t), scheme, certificates));
      const client = clientOf(new Connect({ proxy, ca: certificates.ca }));
      await client.connect();
      const [{ ssl, answer, long }] = (await client.query(QUERY, [41])).rows;
      await client.end();
      assert.deepEqual([ssl, answer, long.length], [true, 42, 1_000_000]);
    });
  }

  test("a database that is not trusted is refused", async () => {
    await assert.rejects(clientOf(new Connect()).connect(), /TLS handshake with .* failed/);
  });
});
