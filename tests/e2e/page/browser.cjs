// node browser.cjs SCENE URL [PID]: plays a scene on the status page. With SCREENSHOTS set to a folder, it saves a picture there.
/* global document */
const assert = require("node:assert/strict");
const { execSync } = require("node:child_process");
const puppeteer = require("puppeteer-core");

const [scene, url, workerProcess] = process.argv.slice(2);

const shows = (page, selector, pattern) =>
  page.waitForFunction((all, source) => new RegExp(source).test(document.querySelector(all)?.innerText ?? ""), {}, selector, pattern.source);
const shards = (page, read) => page.$$eval(".shard", read);
const shoot = (page, name = scene) => process.env.SCREENSHOTS && page.screenshot({ path: `${process.env.SCREENSHOTS}/${name}.png`, fullPage: true });

const scenes = {
  async incident(page) {
    await shows(page, "#failures", /<img src=x onerror=[^]*shardgate offsets skip/);
    await shows(page, "#errors", /<img src=x/);
    await shows(page, "#pipelines", /kinesis → kafka\s+failed\s+task 0 has failed[^]*0 of 1\s+0\s+[1-9]\d* (s|min|h)/);
    await shows(page, "#lineage", /1 with a bad record\s*1 with a failed task\s*1 waiting for a parent\s*2 ended[^]*000001: with a bad record/);
    assert.deepEqual([await page.title(), await page.$("img")], ["1 failed – Shardgate", null]);
    assert.deepEqual(await shards(page, (all) => all.map(({ classList, style }) => `${classList[2]} ${style.left} ${style.width} ${style.top}`)), [
      "ended 0% 50% 96px",
      "failed 50% 50% 0px",
      "blocked 0% 25% 0px",
      "ended 25% 25% 64px",
      "waiting 25% 75% 32px",
    ]);
    await shoot(page);

    const lastSeen = await page.$eval("#errors td", (cell) => cell.innerText);
    await page.click("#restart");
    await page.waitForFunction((old) => document.querySelector("#errors td")?.innerText > old, {}, lastSeen);
    await page.click("#pause");
    await shows(page, "#tasks", /paused/);
    await shows(page, "#lineage", /2 paused/);
    await page.click("#resume");
    await shows(page, "#tasks", /failed/);
  },

  async trouble(page) {
    // The worst come first, although their names come last.
    await shows(page, "#pipelines tbody", /^z-failed[^]*x-broken[^]*warning\s+its file[^]*y-junk[^]*warning\s+3 dead letters[^]*p0[^]*w-backfill[^]*finished/);
    await shows(page, "#file-errors", /new\.yaml/);
    await page.waitForFunction(() => document.title === "1 failed, 3 warnings – Shardgate");
    await page.click('a[href="#y-junk"]');
    await shows(page, "#dead-letters", /3 dead letters[^]*3\s[^]*JSON/);
    await page.waitForFunction(() => document.querySelectorAll('figure path[d*="L"]').length === 2);
    await shoot(page);

    await page.click("#pause");
    await shows(page, "#outcome", /pause/);
    await page.click('a[href="#w-backfill"]');
    await shows(page, "#backfill", /100%/);
    await shows(page, "#outcome", /^$/);

    await page.setViewport({ width: 500, height: 700 });
    assert.ok(await page.$eval("#pipelines td:last-child", (cell) => cell.getBoundingClientRect().right <= 500));
    await shoot(page, "narrow");

    await page.goto(`${url}#nothing`);
    await shows(page, "#unknown", /No such pipeline: nothing/);
    assert.ok(await page.$eval("#chosen", (section) => section.hidden));

    process.kill(Number(workerProcess), "SIGSTOP");
    await shows(page, "#alert", /does not respond. What follows is \d+ s old/).finally(() => process.kill(Number(workerProcess), "SIGCONT"));
    await shows(page, "#alert", /^$/);
  },

  async thousand(page) {
    await shows(page, "#lineage", /1,000 reading/);
    assert.equal(await shards(page, (all) => all.length), 1000);
    await shoot(page);
    await page.focus("input");
    await page.keyboard.press("End");
    await page.click('[data-name="shardId-000000000777"]');
    await shows(page, "#lineage", /shardId-000000000777: reading, task \d/);
    assert.ok((await shards(page, (all) => all[777].offsetWidth)) > 100);
    await page.keyboard.press("ArrowRight");
    await shows(page, "#lineage", /shardId-000000000778: reading/);
  },

  async demo(page) {
    // The demo reshards every 15 s, and the browser may start after any of those.
    await shows(page, "#lineage", /[3-6] reading\s*([4-9]|\d\d+) ended/);
    await shows(page, "#pipelines", /orders\s+kinesis → kafka\s+running\s+all tasks are running\s+2 of 2\s+[1-9]\d+\s+0 s/);
    await shows(page, "#tasks", /:\d+\s+0\s+running/);
    await page.waitForFunction(() => /(L.*){8}/.test(document.querySelector("figure path")?.getAttribute("d") ?? ""));
    await shoot(page);
  },
};

async function main() {
  const browser = await puppeteer.launch({
    executablePath: execSync("command -v chromium", { encoding: "utf8" }).trim(),
    pipe: true,
    timeout: 80_000,
    // No name resolves, so the browser reaches nothing but the worker.
    args: ["--no-sandbox", "--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"],
  });
  const page = await browser.newPage();
  try {
    const faults = [];
    page.on("pageerror", (error) => faults.push(error.message));
    page.on("console", (message) => /Content Security|Trusted/.test(message.text()) && faults.push(message.text()));
    page.on("request", (request) => request.url().startsWith(url.replace(/ui\/?$/, "")) || request.url() === "data:," || faults.push(request.url()));
    page.setDefaultTimeout(70_000);
    await page.authenticate({ username: "anyone", password: "hunter2" });
    await page.setViewport({ width: 1100, height: 600 });
    await page.goto(url);
    await scenes[scene](page);
    assert.deepEqual(faults, []);
  } catch (error) {
    process.stderr.write(`${error.stack}\nThe page shows:\n${(await page.evaluate(() => document.body.innerText)).slice(0, 3000)}\n`);
    process.exitCode = 1;
  }
  await browser.close();
}

main();
