// node browser.cjs SCENE URL: plays a scene on the status page. With SCREENSHOTS set to a folder, it saves a picture there.
/* global document */
const assert = require("node:assert/strict");
const { execSync } = require("node:child_process");
const puppeteer = require("puppeteer-core");

const [scene, url] = process.argv.slice(2);

const shows = (page, selector, pattern) =>
  page.waitForFunction((all, source) => new RegExp(source).test(document.querySelector(all)?.innerText ?? ""), {}, selector, pattern.source);
const shards = (page, read) => page.$$eval(".shard", read);
const shoot = (page) => process.env.SCREENSHOTS && page.screenshot({ path: `${process.env.SCREENSHOTS}/${scene}.png`, fullPage: true });

const scenes = {
  async incident(page) {
    await shows(page, "#failures", /<img src=x onerror=[^]*shardgate offsets skip/);
    await shows(page, "#errors", /<img src=x/);
    await shows(page, "#pipelines", /kinesis → kafka\s+failed\s+0 of 1\s+0\s+[1-9]\d* (s|min|h)/);
    await shows(page, "#lineage", /2 reading\s*1 waiting for a parent\s*2 ended/);
    assert.deepEqual([await page.title(), await page.$("img")], ["Shardgate", null]);
    assert.deepEqual(await shards(page, (all) => all.map(({ classList, style }) => `${classList[2]} ${style.left} ${style.width} ${style.top}`)), [
      "ended 0% 50% 0px",
      "reading 50% 50% 0px",
      "reading 0% 25% 32px",
      "ended 25% 25% 32px",
      "waiting 25% 75% 64px",
    ]);
    await shoot(page);

    const lastSeen = await page.$eval("#errors td", (cell) => cell.innerText);
    await page.click("#restart");
    await page.waitForFunction((old) => document.querySelector("#errors td")?.innerText > old, {}, lastSeen);
    await page.click("#pause");
    await shows(page, "#tasks", /paused/);
    await page.click("#resume");
    await shows(page, "#tasks", /failed/);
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
  },

  async demo(page) {
    // The demo reshards every 15 s, and the browser may start after any of those.
    await shows(page, "#lineage", /[3-6] reading\s*([4-9]|\d\d+) ended/);
    await shows(page, "#pipelines", /orders\s+kinesis → kafka\s+running\s+2 of 2\s+[1-9]\d+\s+0 s/);
    await shows(page, "#tasks", /:\d+\s+0\s+running/);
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
    await page.setViewport({ width: 1000, height: 500 });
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
