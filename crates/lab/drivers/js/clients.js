// Prints what a crowd of clients of one driver sees: clients.js pg|postgres PORT DATABASE.
// Each client has a table of its own, so the transcript does not depend on how they interleave.

import { once } from "node:events";
import { text } from "node:stream/consumers";
import { pipeline } from "node:stream/promises";
import { setTimeout as pause } from "node:timers/promises";
import pg from "pg";
import copy from "pg-copy-streams";
import Cursor from "pg-cursor";
import postgres from "postgres";

const [driver, port, database] = process.argv.slice(2);
const url = `postgresql://app:s3cret@127.0.0.1:${port}/${database}`;
const VALUES = [2 ** 40, 1.5, "naïve '", Buffer.of(0, 255), true, null, new Date(0), { a: [1] }];
const TYPES = ["int8", "float8", "text", "bytea", "bool", "text", "timestamptz", "jsonb"];
const CASTS = `SELECT ${TYPES.map((type, at) => `$${at + 1}::${type} AS c${at}`)}`;
const SLEEP = "SELECT pg_sleep(60)";
const ASLEEP = `SELECT FROM pg_stat_activity WHERE state = 'active' AND query = '${SLEEP}'`;

const outcome = (work) => work.catch((error) => [error.code, error.message]);

async function withPg(n, table, say) {
  const db = new pg.Client(url);
  const rows = async (...query) => (await db.query(...query)).rows;
  const insert = (id) => rows({ name: "insert", text: `INSERT INTO ${table} VALUES ($1)` }, [id]);
  const all = `SELECT * FROM ${table} ORDER BY id`;
  // Every client gives this name to a different statement.
  const read = () => rows({ name: "read", text: all });
  await db.connect();
  await db.query(`SET lock_timeout = '${100 + n}s'`);
  await db.query(`CREATE TABLE ${table} (id int PRIMARY KEY)`);
  say("types", await rows(CASTS, VALUES));
  for (const id of [0, 1, 2]) {
    await insert(id);
    say("reread", await read(), await read(), await rows(all), await rows(all));
  }
  await db.query(`ALTER TABLE ${table} ADD body text`);
  say("altered", await outcome(read()), await rows(all));
  await db.query("DEALLOCATE read");
  say("deallocated", await outcome(read()));
  await db.query("BEGIN");
  await insert(10);
  await db.query("SAVEPOINT s");
  say("duplicate", await outcome(insert(10)), await outcome(rows(all)));
  await db.query("ROLLBACK TO s; COMMIT");
  say("committed", await rows(all));
  say("batch", await outcome(rows(`INSERT INTO ${table} VALUES (30); SELECT 1 / 0`)));
  await pipeline(["40\ttab\\there\n"], db.query(copy.from(`COPY ${table} FROM STDIN`)));
  say("copy", await text(db.query(copy.to(`COPY (${all}) TO STDOUT`))), await rows(all));
  const cursor = db.query(new Cursor(all));
  say("cursor", await cursor.read(2), await cursor.read(2));
  await cursor.close();
  say("pages", await rows({ text: all, rows: 2 }));
  say("setting", await rows("SHOW lock_timeout"));
  if (n === 0) {
    const other = new pg.Client(url);
    await other.connect();
    const sleep = new pg.Query(SLEEP);
    const failed = once(db.query(sleep), "error");
    while (!(await other.query(ASLEEP)).rowCount) await pause(10);
    new pg.Client(url).cancel(db, sleep);
    say("cancelled", (await failed)[0].code);
    await db.query("LISTEN news");
    const news = once(db, "notification");
    await other.query("NOTIFY news, 'hello'");
    say("notified", (await news)[0].payload);
    await other.end();
  }
  await db.end();
}

async function withPostgres(n, name, say) {
  const sql = postgres(url, { max: 1 });
  const table = sql(name);
  const insert = (id, on = sql) => on`INSERT INTO ${table} VALUES (${id}) RETURNING id`;
  const read = () => sql`SELECT * FROM ${table} ORDER BY id`;
  await sql.unsafe(`SET lock_timeout = '${100 + n}s'`);
  await sql`CREATE TABLE ${table} (id int PRIMARY KEY)`;
  say("types", await sql.unsafe(CASTS, VALUES), await sql`SELECT ${[1, n]}::int4[]`);
  for (const id of [0, 1, 2]) say("reread", await insert(id), await read(), await read());
  await sql`ALTER TABLE ${table} ADD body text`;
  say("altered", await outcome(read()));
  await sql.begin(async (transaction) => {
    await insert(10, transaction);
    say("duplicate", await outcome(transaction.savepoint((inner) => insert(10, inner))));
  });
  say("committed", await read());
  say(
    "pipeline",
    await Promise.all([20, 0, 21].flatMap((id) => [insert(id), read()]).map(outcome)),
  );
  say("batch", await outcome(sql.begin((on) => [30, 0, 31].map((id) => insert(id, on)))));
  await pipeline(["40\ttab\\there\n"], await sql`COPY ${table} FROM STDIN`.writable());
  say("copy", await text(await sql`COPY (${read()}) TO STDOUT`.readable()), await read());
  for await (const page of read().cursor(3)) say("cursor", page);
  await read().cursor(2, () => sql.CLOSE);
  say("setting", await sql`SHOW lock_timeout`);
  if (n === 0) {
    const other = postgres(url);
    const sleep = sql.unsafe(SLEEP);
    const failed = outcome(sleep);
    while (!(await other.unsafe(ASLEEP)).count) await pause(10);
    sleep.cancel();
    say("cancelled", await failed);
    const notify = () => other.notify("news", "hello").catch(console.error);
    say("notified", await new Promise((heard) => sql.listen("news", heard, notify)));
    await other.end();
  }
  await sql`DEALLOCATE ALL`;
  say("deallocated", await outcome(read()));
  await sql.end();
}

async function client(n) {
  const lines = [];
  const say = (step, ...seen) => lines.push(`${n} ${step} ${JSON.stringify(seen)}`);
  await { pg: withPg, postgres: withPostgres }[driver](n, `notes${n}`, say);
  return lines.join("\n");
}

setTimeout(() => {
  throw new Error("a client is stuck");
}, 45_000).unref();
console.log((await Promise.all(Array.from({ length: 20 }, (_, n) => client(n)))).join("\n"));
