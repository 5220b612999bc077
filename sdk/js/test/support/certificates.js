// A fresh CA, a server certificate from it, and one that it did not sign.

import { readFile, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { run } from "./scratch.js";

const CONFIG = `
[req]
distinguished_name = name
[name]
[ca]
basicConstraints = critical, CA:TRUE
keyUsage = keyCertSign
[server]
basicConstraints = CA:FALSE
# workerd looks for an IP address among the DNS names.
subjectAltName = IP:127.0.0.1, DNS:127.0.0.1, DNS:localhost, DNS:peer.test
`;

export async function makeCertificates(scope) {
  const cwd = await scope.folder();
  await writeFile(join(cwd, "openssl.cnf"), CONFIG);
  const make = async (name, extensions, signer = "") => {
    const command = `req -x509 -config openssl.cnf -extensions ${extensions} -subj /CN=${name}
      -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2
      -keyout ${name}.key -out ${name}.pem ${signer}`;
    await run("openssl", command.trim().split(/\s+/), { cwd });
    const read = (ending) => readFile(join(cwd, `${name}.${ending}`), "utf8");
    return { cert: await read("pem"), key: await read("key") };
  };
  return {
    ca: (await make("ca", "ca")).cert,
    caFile: join(cwd, "ca.pem"),
    server: await make("server", "server", "-CA ca.pem -CAkey ca.key"),
    stranger: await make("stranger", "server"),
  };
}
