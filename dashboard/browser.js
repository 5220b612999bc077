// Starts the Chromium that $CHROMIUM names, for the tests and the screenshot.

import { chromium } from "playwright-core";

export const DESKTOP = { width: 1360, height: 900 };

export function launch() {
  const executablePath = process.env.CHROMIUM;
  if (!executablePath) throw new Error("Set CHROMIUM to the path of a Chromium executable.");
  return chromium.launch({
    executablePath,
    args: [
      "--no-sandbox",
      "--disable-gpu",
      "--disable-dev-shm-usage",
      "--disable-background-networking",
      "--disable-component-update",
    ],
  });
}
