// A real farspan node with one proxy.

import { writeFile } from "node:fs/promises";
import { join, resolve } from "node:path";
import { fileURLToPath } from "node:url";
import { run } from "./scratch.js";

const BUILT = fileURLToPath(new URL("../../../../target/debug/farspan", import.meta.url));
const BINARY = resolve(process.env.FARSPAN_BIN || BUILT);

const CONFIG = `[node]
state_dir = "state"
[[proxy]]
name = "js"
listen = "127.0.0.1:0"
allow_targets = ["127.0.0.1", "::1"]
users = [{ name = "ci", secret = "s3cret" }]
`;

/** Returns the proxy's URL, with its user and secret. `scheme` is "http" or "https". */
export async function startFarspan(scope, scheme, certificates) {
  const cwd = await scope.folder();
  const file = join(cwd, "farspan.toml");
  const tls = scheme === "https" ? 'tls = { cert = "c.pem", key = "k.pem" }\n' : "";
  await writeFile(file, CONFIG + tls);
  await writeFile(join(cwd, "c.pem"), certificates.server.cert);
  await writeFile(join(cwd, "k.pem"), certificates.server.key, { mode: 0o600 });
  const address = await scope.daemon(BINARY, ["run", "-c", file], { cwd }).ready(async () => {
    const { stdout } = await run(BINARY, ["status", "--json", "-c", file], { cwd });
    return JSON.parse(stdout).services[0].listen[0];
  });
  return `${scheme}://ci:s3cret@${address}`;
}
