// The page in Chromium, against running nodes. A state that a healthy node does not reach is
// staged by answering the page's requests.

import assert from "node:assert/strict";
import { describe, test } from "node:test";
import { isFailure } from "../page/close-reasons.js";
import { rates } from "../page/rates.js";
import { siege } from "./siege.js";
import { EMPTY, POOLER, openFlow, picture, sees, submit, visit } from "./harness.js";

const MARKUP = `<img src=x onerror=alert(1)>"'`;

const focused = (page) => page.evaluate(() => document.activeElement.id);
const isDark = (page) =>
  page.evaluate(
    () => Number(getComputedStyle(document.body).backgroundColor.match(/\d+/)[0]) < 128,
  );

const overflowing = (page) =>
  page
    .locator("html, .scroll")
    .evaluateAll((all) =>
      all.filter((it) => it.scrollWidth > it.clientWidth).map((it) => it.id || it.tagName),
    );

async function everyPanel(page) {
  await sees(page, "#mesh-graph .vertex.good, #mesh-graph .vertex.warn", "fra");
  await sees(page, "#services tr:has(.health .good)", "web");
  await sees(page, "#services tr", "dead");
  await sees(page, "#top-clients li", "127.0.0.1");
  await sees(page, "#top-failures li", "connection_refused");
  for (const chart of ["bytes", "flows", "failures"]) await sees(page, `#history-${chart} svg`);
  await sees(page, "#shield-rules tr", "198.51.100.0/24");
  await sees(page, "#search-results tr", "web");
  await sees(page, "#tail-state", "Live");
}

describe("the dashboard", () => {
  test("every panel fills, and the theme follows the system until it is toggled", () =>
    visit({ colorScheme: "light" }, async (page) => {
      await everyPanel(page);
      assert.equal(await page.title(), "ams · farspan");
      assert.equal(await isDark(page), false);
      await picture(page, "light");
      await page.emulateMedia({ colorScheme: "dark" });
      await sees(page, "#theme[aria-pressed=true]");
      assert.equal(await isDark(page), true);
      await picture(page, "dark");
      await page.click("#theme");
      await page.reload();
      await sees(page, "#theme[aria-pressed=false]");
      assert.equal(await isDark(page), false);
    }));

  test("a flow moves the live chart while open, and reaches the tail when it ends", () =>
    visit({}, async (page) => {
      await sees(page, "#tail-state", "Live");
      const flow = await openFlow();
      await flow.echo(32_768);
      await sees(page, "#live-traffic .key.down", /[kM]bit\/s/);
      await flow.close();
      await sees(page, "#tail-results tr", flow.client);

      await submit(page, "#tail-filter", 'service == "web" and bytes_up > 1KiB');
      await sees(page, "#tail-state", "Live");
      await page.click("#tail-pause");
      const [small, large] = [await openFlow(), await openFlow()];
      await small.close();
      await large.echo(4096);
      await large.close();
      await sees(page, "#tail-state", /Paused · [1-9]/);
      assert.equal(await page.locator("#tail-results tr").count(), 0);
      await page.click("#tail-pause");
      await sees(page, "#tail-results tr", large.client);
      assert.equal(await page.locator("#tail-results tr", { hasText: small.client }).count(), 0);
    }));

  test("a ranking leads to its flows, and markup in a record stays text", () =>
    visit({}, async (page) => {
      await page.locator("#top-clients button", { hasText: "127.0.0.1" }).click();
      assert.equal(await page.inputValue("#search-filter"), 'client == "127.0.0.1"');
      await sees(page, "#search-state", /[1-9]\d* flow/);

      await submit(page, "#search-filter", "user != null");
      await sees(page, "#search-state", /[1-9]\d* flow/);
      await page
        .locator("#search-results tr", { hasText: MARKUP })
        .getByRole("button")
        .first()
        .click();
      await sees(page, "#record dd", MARKUP);
      assert.equal(await page.locator("img").count(), 0);
      await page.locator("#record button", { hasText: MARKUP }).click();
      assert.equal(await page.inputValue("#search-filter"), `user == ${JSON.stringify(MARKUP)}`);
      await sees(page, "#search-state", /^1 flow$/);
    }));

  test("a site shows its responses and claimed names, and a request's path stays text", () =>
    visit({}, async (page) => {
      const path = "/&lt;img&gt;'";
      await sees(page, "#services tr", /shop.*site · tcp.*responses · 4xx: 1/);
      await sees(page, "#services tr", /claim.*http:\/\/blog\.apps\.test:\d+.*held.*blog@fra/);

      await submit(page, "#search-filter", "method != null");
      await sees(page, "#search-state", /^1 flow$/);
      await sees(page, "#search-results tr", `GET shop.test${path}`);
      await sees(page, "#search-results tr", "status 404");
      await picture(page, "site");
      await page.locator("#search-results tr").getByRole("button").click();
      await sees(page, "#record dd", path);
      await page.locator("#record button", { hasText: /^404$/ }).click();
      assert.equal(await page.inputValue("#search-filter"), "status == 404");
      await sees(page, "#search-state", /^1 flow$/);
    }));

  test("a wrong filter gets a caret at its column", () =>
    visit({ expected: /status of 4\d\d/ }, async (page) => {
      const lead = 'sni == "🙂" and ';
      for (const panel of ["search", "tail"]) {
        await submit(page, `#${panel}-filter`, `${lead}colour == 1`);
        const caret = page.locator(`#${panel}-error .caret`);
        assert.equal(await caret.evaluate((it) => it.previousSibling.textContent), lead);
        assert.equal(await page.getAttribute(`#${panel}-filter`, "aria-invalid"), "true");
        await picture(page, `wrong-${panel}-filter`);
        await submit(page, `#${panel}-filter`, "");
        await caret.waitFor({ state: "detached" });
      }
    }));

  test("the keyboard selects a route, reads a chart, changes the range and reaches the search", () =>
    visit({}, async (page) => {
      await everyPanel(page);
      await page.focus("#live-errors .plot");
      await page.keyboard.press("Tab");
      assert.equal(
        await page.evaluate(() => getComputedStyle(document.activeElement).outlineStyle),
        "solid",
      );
      await page.keyboard.press("Enter");
      await sees(page, "#route", "ams → fra");
      assert.equal(await page.locator("#mesh-graph .edge.chosen").count(), 1);
      assert.equal(await page.locator("#mesh-nodes :focus").textContent(), "fra");

      assert.match(
        await page.getAttribute("#history-flows .plot", "aria-label"),
        /Ended .*[1-9].*, peak/,
      );
      await page.press("#history-flows .plot", "End");
      assert.match(await page.textContent("#history-flows [role=status]"), /Ended .*\d\d:\d\d/);

      await page.press("#range :checked", "ArrowRight");
      await sees(page, "#history-flows .caption", "per 5 min");

      await page.keyboard.press("/");
      assert.equal(await focused(page), "search-filter");
      await page.keyboard.type("0/8");
      assert.equal(await page.inputValue("#search-filter"), "0/8");
    }));

  test("a phone does not scroll sideways", () =>
    visit({ viewport: { width: 375, height: 740 }, hasTouch: true }, async (page) => {
      await everyPanel(page);
      await page.tap("#mesh-graph [data-node=fra] circle:not(.halo)");
      await sees(page, "#route", "ams → fra");
      assert.deepEqual(await overflowing(page), []);
      await picture(page, "phone");
    }));

  test("the right token opens a node, whose empty panels say what to do", () =>
    visit({ url: EMPTY, expected: /status of 401/ }, async (page) => {
      await sees(page, "#login");
      assert.equal(await focused(page), "token");
      await submit(page, "#token", "wrong");
      await sees(page, "#login-error", "refused");
      await picture(page, "token");
      await submit(page, "#token", "t0ken");
      await sees(page, "#mesh .empty", "farspan mesh init");
      await page.reload();
      await sees(page, "#history .empty", "No flows yet");
      await sees(page, "#shield-rules .empty", "farspan shield ban");
      await sees(page, "#shield-lists .empty", "deny_files");
      await sees(page, "#shield-xdp .empty", "XDP is off");
      await sees(page, "#search .empty", "No flows yet");
      await sees(page, "#tail .empty", "Waiting for flows");
      await sees(page, "#tail-state", "Live");
      assert.equal(await page.evaluate(() => localStorage.length), 0);
      await picture(page, "empty");
    }));

  test("a sample gets bands, and a search that was cut short says so", () => {
    const time = new Date().toISOString();
    const value = { estimate: 1000, lower: 800, upper: 1200 };
    const group = { time, client: null, service: "web", end: "denied", count: value, sum: value };
    const prepare = (page) =>
      page.route("**/api/query?*", (route) => {
        const grouped = /[?&](by|every)=/.test(route.request().url());
        const json = grouped
          ? { rows: [group], resolution: 0.1, warnings: [MARKUP], searched_since: null }
          : { rows: [], resolution: 1, warnings: [], searched_since: time };
        return route.fulfill({ json });
      });
    return visit({ prepare }, async (page) => {
      await sees(page, "#precision", "10% sample");
      await sees(page, "#history-notes", MARKUP);
      await sees(page, "#history-flows .band");
      await page.press("#history-flows .plot", "End");
      await sees(page, "#history-flows .legend", "(800 to 1,200)");
      await sees(page, "#search-notes", "ran out of time");
    });
  });

  test("a node that is unreachable, then has no store and no services, is explained", () => {
    const prepare = async (page) => {
      await page.route("**/api/query?*", (route) =>
        route.fulfill({ status: 409, json: { error: "off" } }),
      );
      await page.route("**/api/tail*", (route) =>
        route.fulfill({ body: '\n{"notice":"fra does not consent"}\n' }),
      );
      await page.route("**/api/status", async (route) => {
        const status = await (await route.fetch()).json();
        await route.fulfill({
          json: {
            ...status,
            services: [],
            exit: { ...status.exit, flows: 0, ended: {} },
            records: { error: "disk full" },
          },
        });
      });
      await page.route("**/api/status", (route) => route.abort(), { times: 1 });
    };
    return visit({ prepare, expected: /status of 409|ERR_FAILED/ }, async (page) => {
      await sees(page, "#unreachable", "does not answer");
      await sees(page, "#records-error", "disk full");
      assert.equal(await page.isVisible("#unreachable"), false);
      await sees(page, "#services .empty", "No services");
      await sees(page, "#history .empty", "The store is off");
      await sees(page, "#search .empty", "The store is off");
      await sees(page, "#tail-notes", "fra does not consent");
      await page.waitForRequest("**/api/tail*");
      await page.unrouteAll({ behavior: "ignoreErrors" });
    });
  });

  test("the shield shows a ban, and a list's bad line as text", () =>
    visit({}, async (page) => {
      await sees(page, "#shield-mode", "watch");
      await sees(page, "#shield-rules tr", /198\.51\.100\.0\/24.*all.*ams.*drop.*30 d.*by command/);
      await sees(page, "#shield-services tr", /web.*calm.*learning/);
      await sees(page, "#shield-lists", /list\.txt.*2 prefixes · 1 bad line/);
      await sees(page, "#shield-lists small", 'line 2: "<img src=x onerror=alert(1)>"');
      assert.equal(await page.locator("img").count(), 0);
      assert.equal(await page.textContent("#shield-more"), "");
    }));

  test("a shield under attack shows its rules, a hundred rows, and all that is wrong", () => {
    const prepare = (page) =>
      page.route("**/api/shield", (route) => route.fulfill({ json: siege(MARKUP) }));
    return visit({ prepare }, async (page) => {
      await sees(page, "#shield-mode", "enforce");
      await sees(page, "#shield-rules tr", /ja4 t13d.*TLS handshakes.*web.*ams.*drop.*48,211/);
      await sees(page, "#shield-rules tr", /lead 17 00 \?\? 2a.*game.*fra.*watch/);
      assert.equal(await page.locator("#shield-rules tbody tr").count(), 100);
      await sees(page, "#shield-more", "9,902 more");
      await sees(page, "#shield-services tr", /web.*1 rule.*2\.1 · threshold 7\.7/);
      await sees(page, "#shield-services tr", /game.*overloaded.*31\.4 · unusual/);
      await sees(page, "#shield-services small", "silent_target_share from 0.02 to 0.91");
      await sees(page, "#shield-lists .bad", "it does not exist");
      await sees(page, "#shield-lists", "and 11 more");
      await sees(page, "#shield-xdp", /eth0.*attached.*eth1.*no such interface.*Lists: 1\.2M/);
      for (const part of ["rules", "lists", "notes"]) await sees(page, `#shield-${part}`, MARKUP);
      assert.equal(await page.locator("img").count(), 0);
      await picture(page, "siege");
      await page.setViewportSize({ width: 375, height: 740 });
      await page.reload();
      await sees(page, "#shield-more", "9,902 more");
      assert.deepEqual(await overflowing(page), []);
      await picture(page, "siege-phone");
    });
  });

  test("a pool's use and a cache's hit rate show only on a node that has them", async () => {
    await visit({ url: POOLER }, async (page) => {
      await sees(page, "#postgres-pools tr", /app at 127\.0\.0\.1:5432.*1 of 4 busy · 1 pinned/);
      await sees(page, "#postgres-caches tr", /at 127\.0\.0\.1:5432.*75%/);
      await sees(page, "nav a", "PostgreSQL");
    });
    await visit({}, async (page) => {
      await sees(page, "#services tr", "web");
      assert.equal(await page.locator("#postgres:visible, #postgres-link:visible").count(), 0);
    });
  });

  test("full pools show their waits, a hundred rows, and names as text", () => {
    const names = { target: MARKUP, database: MARKUP };
    const use = { size: 20, busy: 20, pinned: 3, idle: 0, waiting: 41, transactions: 90_210 };
    const pool = { ...names, ...use, user: MARKUP, waits: 8, waited_us: 100_000, timeouts: 2 };
    const cache = { ...names, hits: 0, misses: 7, invalidations: 5, bytes: 2048 };
    const postgres = { pools: Array(4096).fill(pool), caches: [cache] };
    const prepare = async (page) => {
      const status = await (await fetch(`${POOLER}/api/status`)).json();
      await page.route("**/api/status", (route) =>
        route.fulfill({ json: { ...status, postgres } }),
      );
    };
    return visit({ url: POOLER, prepare }, async (page) => {
      await sees(page, "#postgres-pools [data-title=Waiting] .warn", "41");
      await sees(page, "#postgres-pools [data-title=Waits]", "mean 12.5 ms");
      await sees(page, "#postgres-pools [data-title=Timeouts] .bad", "2");
      assert.equal(await page.locator("#postgres-pools tbody tr").count(), 100);
      await sees(page, "#postgres-pools", "3,996 more");
      await sees(page, "#postgres-caches tr", /0%.*2 KiB/);
      for (const part of ["pools", "caches"]) await sees(page, `#postgres-${part} b`, MARKUP);
      assert.equal(await page.locator("img").count(), 0);
      postgres.pools.length = 1;
      for (const width of [1280, 880, 375]) {
        await page.setViewportSize({ width, height: 740 });
        await page.reload();
        await sees(page, "#postgres-pools tr", "20 of 20 busy");
        assert.deepEqual(await overflowing(page), [], `at ${width}`);
        await picture(page, `postgres-${width}`);
      }
    });
  });

  test("a blocked flow counts as other refusals do", () => {
    assert.deepEqual(["blocked", "denied", "closed"].map(isFailure), [true, true, false]);
  });

  test("rates survive a removed service, and skip a new worker", () => {
    const counts = (name, n) => ({
      name,
      bytes_up: n,
      bytes_down: 2 * n,
      ended: { finished: n, denied: n },
    });
    const reading = (time, pid, n, ...others) => ({
      time,
      status: { pid, exit: counts("", n), services: [counts("web", n), ...others] },
    });
    const before = reading(0, 1, 10, counts("old", 9000));
    assert.deepEqual(rates(before, reading(2000, 1, 15)), { up: 40, down: 80, errors: 5 });
    assert.equal(rates(before, reading(2000, 2, 15)), null);
  });
});
