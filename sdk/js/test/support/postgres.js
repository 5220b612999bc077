// A real PostgreSQL server that takes TLS connections only.

import { existsSync, readdirSync } from "node:fs";
import { readFile, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { refusingAddress } from "./listen.js";
import { run } from "./scratch.js";

const UNPACKED = "../../../../target/tools/root/usr/lib/postgresql/15/bin";
const SYSTEM = "/usr/lib/postgresql";

function findPrograms() {
  const versions = existsSync(SYSTEM) ? readdirSync(SYSTEM) : [];
  const folder = [
    process.env.PG_BIN,
    fileURLToPath(new URL(UNPACKED, import.meta.url)),
    ...versions.map((version) => join(SYSTEM, version, "bin")),
  ].find((folder) => folder && existsSync(join(folder, "postgres")));
  if (!folder) throw new Error("PostgreSQL was not found; set PG_BIN to its programs' folder");
  return folder;
}

/** PostgreSQL refuses to run as root, so root runs it as another user of a new namespace. */
function command(name, args) {
  const program = join(findPrograms(), name);
  if (process.getuid() !== 0) return [program, args];
  return ["unshare", ["--map-user=1000", "--map-group=1000", program, ...args]];
}

/** Returns the settings for a `pg.Client`. */
export async function startPostgres(scope, certificates) {
  const cwd = await scope.folder();
  const data = join(cwd, "data");
  const login = { user: "ci", password: "pg-secret", database: "postgres" };
  await writeFile(join(cwd, "password"), login.password);
  const init = ["-D", data, "-U", login.user, "--pwfile=password", "--no-sync", "--no-locale"];
  await run(...command("initdb", [...init, "--auth=scram-sha-256"]), { cwd });
  await writeFile(join(data, "pg_hba.conf"), "hostssl all all 127.0.0.1/32 scram-sha-256\n");
  await writeFile(join(data, "server.crt"), certificates.server.cert);
  await writeFile(join(data, "server.key"), certificates.server.key, { mode: 0o600 });

  // PostgreSQL cannot take port 0. With SO_REUSEADDR it can share one that a client holds.
  const [host, port] = (await refusingAddress(scope)).split(":");
  const settings = ["ssl=on", "fsync=off", "unix_socket_directories="].flatMap((s) => ["-c", s]);
  const server = command("postgres", ["-D", data, "-h", host, "-p", port, ...settings]);
  await scope
    .daemon(...server, { cwd, signal: "SIGINT" })
    .ready(async () => /^ready/m.test(await readFile(join(data, "postmaster.pid"), "utf8")));
  return { ...login, host, port: Number(port) };
}
