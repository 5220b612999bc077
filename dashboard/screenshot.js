// Saves the README's picture: node screenshot.js URL FILE

import { DESKTOP, launch } from "./browser.js";

/** At one every two seconds, these span the live charts. */
const SAMPLES = 12;

const [url, path] = process.argv.slice(2);
if (!url || !path) {
  console.error("usage: node screenshot.js URL FILE");
  process.exit(2);
}

const browser = await launch();
try {
  const page = await browser.newPage({ viewport: DESKTOP, deviceScaleFactor: 1.5 });
  await page.goto(url);
  for (let sample = 0; sample < SAMPLES; sample++) await page.waitForResponse("**/api/status");

  // On a node that has just started, the history was empty when the page loaded.
  await page.locator("#range").dispatchEvent("change");
  await page.locator("#history-body:not([aria-busy])").waitFor({ state: "attached" });

  const detour = page.locator("#mesh-nodes tr", { hasText: "via " }).getByRole("button");
  if (await detour.count()) await detour.first().dispatchEvent("click");

  const { y, height } = await page.locator("#history").boundingBox();
  await page.screenshot({
    path,
    fullPage: true,
    clip: { x: 0, y: 0, width: DESKTOP.width, height: y + height + 15 },
  });
} finally {
  await browser.close();
}
