// The package as a user gets it: packed, and installed into an empty project.

import assert from "node:assert/strict";
import { cp, readdir, symlink, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { test } from "node:test";
import { fileURLToPath } from "node:url";
import { listen } from "./support/listen.js";
import { run, Scope } from "./support/scratch.js";

const ROOT = fileURLToPath(new URL("..", import.meta.url));
const MODULES = join(ROOT, "node_modules");

const PROGRAM = `
import { Connect, connect, SocketError, type Socket, type SocketInfo } from "farspan";

export function mistakes(socket: Socket, error: SocketError): number | undefined {
  // @ts-expect-error: not a kind of transport
  connect("a:1", { secureTransport: "maybe" });
  // @ts-expect-error: the proxy belongs to the set-up
  connect("a:1", { proxy: "http://a" });
  // @ts-expect-error: not bytes
  void socket.writable.getWriter().write(1);
  return error.proxy?.status;
}

const socket = new Connect({ openTimeout: 60_000 }).connect(process.argv[2]);
const info: SocketInfo = await socket.opened;
for await (const chunk of socket.readable) process.stdout.write(chunk);
console.log("", info.alpn);
`;

test("the packed package installs, checks and runs", { timeout: 120_000 }, async (t) => {
  const scope = Scope.of(t);
  const [source, project, cache] = await Promise.all([1, 2, 3].map(() => scope.folder()));
  const npm = (cwd, ...args) =>
    run("npm", [...args, "--offline", "--no-audit", "--no-update-notifier", "--cache", cache], {
      cwd,
    });

  // Packing builds, and other tests are reading `dist` meanwhile.
  const copied = (path) => path !== MODULES && path !== join(ROOT, "dist");
  await cp(ROOT, source, { recursive: true, filter: copied });
  await symlink(MODULES, join(source, "node_modules"));
  await npm(source, "pack", "--pack-destination", project);
  const [tarball] = await readdir(project);
  await writeFile(join(project, "package.json"), '{ "type": "module" }');
  await npm(project, "install", `./${tarball}`);

  const list = async (path) => (await readdir(join(project, path))).filter((n) => n[0] !== ".");
  assert.deepEqual(await list("node_modules"), ["farspan"]);
  assert.deepEqual((await list("node_modules/farspan")).sort(), [
    "LICENSE-APACHE",
    "LICENSE-MIT",
    "README.md",
    "dist",
    "package.json",
  ]);

  await writeFile(join(project, "main.ts"), PROGRAM);
  const flags = "--strict --module nodenext --target es2022 --lib es2022 --types node".split(" ");
  const tsc = [join(MODULES, "typescript/bin/tsc"), "--typeRoots", join(MODULES, "@types")];
  await run(process.execPath, [...tsc, ...flags, "main.ts"], { cwd: project }).catch((error) =>
    assert.fail(error.stdout),
  );
  const address = await listen(scope, (socket) => socket.end("hello"));
  const { stdout } = await run(process.execPath, ["main.js", address], { cwd: project });
  assert.equal(stdout, "hello null\n");
});
