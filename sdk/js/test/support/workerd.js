// A real workerd that runs the scenarios, and can reach loopback only.

import { copyFile, writeFile } from "node:fs/promises";
import { createRequire } from "node:module";
import { join } from "node:path";

const { default: binary, compatibilityDate } = createRequire(import.meta.url)("workerd");
const MODULES = ["worker.js", "index.js", "io.js", "plain.js", "endings.js", "secure.js"];

const CONFIG = `using Workerd = import "/workerd/workerd.capnp";
const config :Workerd.Config = (
  services = [
    (name = "main", worker = (
      compatibilityDate = "${compatibilityDate}",
      modules = [${MODULES.map((name) => `(name = "${name}", esModule = embed "${name}")`)}],
    )),
    (name = "internet", network = (
      allow = ["127.0.0.1/32", "::1/128"],
      tlsOptions = (trustedCertificates = [embed "ca.pem"]),
    )),
  ],
  sockets = [(name = "http", address = "127.0.0.1:0", http = (), service = "main")],
);
`;

/** Returns a function that runs one scenario against an address, and gives its outcome. */
export async function startWorkerd(scope, certificates) {
  const cwd = await scope.folder();
  await writeFile(join(cwd, "config.capnp"), CONFIG);
  await writeFile(join(cwd, "ca.pem"), certificates.ca);
  for (const name of MODULES) {
    await copyFile(new URL(`../scenarios/${name}`, import.meta.url), join(cwd, name));
  }
  const { child, ready } = scope.daemon(binary, ["serve", "config.capnp", "--control-fd=3"], {
    cwd,
    stdio: ["ignore", "ignore", "pipe", "pipe"],
  });
  let events = "";
  child.stdio[3].on("data", (text) => (events += text));
  const port = await ready(async () => JSON.parse(events.split("\n")[0]).port);
  return async ({ name }, address) => {
    const body = JSON.stringify({ name, address });
    const response = await fetch(`http://127.0.0.1:${port}/`, { method: "POST", body });
    if (!response.ok) throw new Error(await response.text());
    return response.json();
  };
}
