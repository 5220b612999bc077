// Opens pages, and fails a test whose page logs an error, breaks its policy or leaves its origin.

import assert from "node:assert/strict";
import { once } from "node:events";
import { connect } from "node:net";
import { join } from "node:path";
import { after, before } from "node:test";
import { DESKTOP, launch } from "../browser.js";

const NAMES = ["DASHBOARD", "EMPTY", "POOLER", "ECHO"];
export const [DASHBOARD, EMPTY, POOLER, ECHO] = NAMES.map((name) => {
  assert.ok(
    process.env[name],
    `${name} is not set. These tests need running nodes: run them through cargo test.`,
  );
  return process.env[name];
});

let browser;
before(async () => (browser = await launch()));
after(() => browser?.close());

/**
 * Runs `body` on a page of its own. Chromium logs each failed request as an error, so `expected`
 * matches those that the test provokes. `prepare` runs before the page loads.
 */
export async function visit({ url = DASHBOARD, expected, prepare, ...options }, body) {
  const page = await browser.newPage({ viewport: DESKTOP, ...options });
  page.setDefaultTimeout(15_000);
  const problems = [];
  page.on("pageerror", (error) => problems.push(error.stack));
  page.on("dialog", (dialog) => {
    problems.push(`a script opened a dialog: ${dialog.message()}`);
    return dialog.dismiss();
  });
  // Chromium reports a violation of the policy on the console too.
  page.on("console", (message) => {
    if (message.type() === "error" && !expected?.test(message.text()))
      problems.push(message.text());
  });
  page.on("request", (request) => {
    if (new URL(request.url()).origin !== new URL(url).origin)
      problems.push(`requested ${request.url()}`);
  });
  try {
    await prepare?.(page);
    const response = await page.goto(url);
    assert.match(response.headers()["content-security-policy"], /default-src 'self'/);
    await body(page);
  } finally {
    await page.close();
    assert.deepEqual(problems, []);
  }
}

/** Waits until something that matches `selector`, with `hasText` in it, is visible. */
export const sees = (page, selector, hasText) =>
  page.locator(selector, { hasText }).first().waitFor();

export async function submit(page, selector, text) {
  await page.fill(selector, text);
  await page.press(selector, "Enter");
}

export async function picture(page, name) {
  if (!process.env.SCREENSHOTS) return;
  await page.evaluate(() => scrollTo(0, 0));
  await page.screenshot({ path: join(process.env.SCREENSHOTS, `${name}.png`), fullPage: true });
}

/** Opens a flow through the service `web`. */
export async function openFlow() {
  const { hostname, port } = new URL(`tcp://${ECHO}`);
  const socket = connect(Number(port), hostname).unref();
  await once(socket, "connect");
  const { localPort } = socket;
  return {
    client: `127.0.0.1:${localPort}`,
    echo: (size) => Promise.all([once(socket, "data"), socket.write(Buffer.alloc(size))]),
    close: () => once(socket.resume().end(), "close"),
  };
}
