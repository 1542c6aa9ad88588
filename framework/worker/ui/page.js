// Polls the cluster's status, draws it, and sends the buttons' requests to the REST API.

import { drawCharts } from "./charts.js";
import { badge, byId, duration, element, rate, table, update } from "./elements.js";
import { drawLineage } from "./lineage.js";

/**
 * @typedef {object} Task
 * @property {number} id
 * @property {string} state The state under Kafka Connect's names.
 * @property {string} [activity] The state under Shardgate's names. A task without a worker has none.
 * @property {string} worker_id
 * @property {string} [trace]
 * @property {number} [records_per_second]
 * @property {number} [lag_seconds]
 * @property {[string, string] | null} [failed_split]
 */
/**
 * @typedef {object} Pipeline
 * @property {string} name
 * @property {string} source
 * @property {string} sink
 * @property {{state: string, rank: number, reason: string}} health
 * @property {{state: string, trace?: string}} connector
 * @property {Task[]} tasks
 * @property {string} [file_error]
 * @property {number} [share_done]
 * @property {{reason: string, count: number, last_at: string}[]} [dead_letters]
 * @property {{at: string, task: number, message: string}[]} [recent_errors]
 */
/** @typedef {import("./lineage.js").Stream} Stream */

const INTERVAL = 1500;
const PATIENCE = 100_000;
const STALE_AFTER = 4000;

/** The worst first. @type {Pipeline[]} */
let pipelines = [];

/** The pipeline that is shown while the address names none. It stays when the order changes. */
let fallback = "";

/** The chosen pipeline's streams, or why they cannot be shown. @type {Stream[] | string | undefined} */
let streams;

let refreshedAt = Date.now();
let trouble = "";

/** What came of the last button that was pressed, by pipeline. @type {Map<string, string>} */
const outcomes = new Map();

/** @returns {Pipeline | undefined} */
function chosen() {
  if (!pipelines.some(({ name }) => name === fallback)) fallback = pipelines[0]?.name ?? "";
  return pipelines.find(({ name }) => name === (location.hash.slice(1) || fallback));
}

/**
 * Paths are relative, so that a proxy may put the page below a prefix.
 * @param {string} path
 * @param {string} [method]
 * @returns {Promise<any>}
 */
async function call(path, method = "GET") {
  // The page's address may hold the token as a password, and `fetch` refuses URLs with credentials.
  const url = new URL(path, location.origin + location.pathname);
  const response = await fetch(url, { method, signal: AbortSignal.timeout(PATIENCE) });
  const body = await response.json().catch(() => null);
  if (!response.ok) throw new Error(body?.message ?? `HTTP ${response.status}`);
  return body;
}

/**
 * @param {unknown} error
 * @returns {string}
 */
const explain = (error) => (error instanceof Error ? error.message : String(error));

/**
 * @param {number} count
 * @param {string} noun
 * @returns {string}
 */
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

/**
 * @param {string} time
 * @returns {string}
 */
const utc = (time) => `${time.slice(0, 19).replace("T", " ")} UTC`;

/**
 * The records a second of some tasks together, and their longest lag.
 * @param {Task[]} tasks
 * @returns {[string, string]}
 */
function rateAndLag(tasks) {
  if (tasks.every((task) => !task.activity)) return ["–", "–"];
  const sum = tasks.reduce((sum, task) => sum + (task.records_per_second ?? 0), 0);
  return [rate(sum), duration(Math.max(...tasks.map((task) => task.lag_seconds ?? 0)))];
}

/** @type {[string, string][]} */
const RATE_AND_LAG = [["Records a second", "number"], ["Lag", "number"]];

/**
 * @param {Pipeline} pipeline
 * @returns {import("./elements.js").Child[]}
 */
function summary({ name, source, sink, health, tasks }) {
  const link = element("a", "", name);
  link.href = `#${name}`;
  link.ariaCurrent = name === chosen()?.name ? "true" : null;
  const reason = element("span", "reason faint", health.reason);
  reason.title = health.reason;
  const running = `${tasks.filter((task) => task.activity === "running").length} of ${tasks.length}`;
  return [link, `${source} → ${sink}`, element("div", "health", badge(health.state), reason), running, ...rateAndLag(tasks)];
}

function drawAlerts() {
  const age = Date.now() - refreshedAt;
  const isStale = age > STALE_AFTER;
  document.body.classList.toggle("stale", isStale);
  byId("alert").textContent = isStale ? `The worker does not respond. What follows is ${duration(age / 1000)} old. ${trouble}` : trouble;
  const counts = ["failed", "warning"].flatMap((state) => {
    const count = pipelines.filter(({ health }) => health.state === state).length + (state === "warning" ? byId("file-errors").childElementCount : 0);
    return count === 0 ? [] : state === "failed" ? `${count} failed` : counted(count, "warning");
  });
  document.title = [isStale ? "No response" : counts.join(", "), "Shardgate"].filter(Boolean).join(" – ");
}

/**
 * The checkpoints say only that a shard is due to be read. Its task's state says whether it is.
 * @param {Pipeline} pipeline
 * @param {Stream} stream
 * @returns {Stream}
 */
function withTaskStates({ connector, tasks }, stream) {
  const splits = stream.splits.map((split) => {
    if (split.state !== "reading") return split;
    const task = tasks[split.task];
    const isBad = task?.failed_split?.[1] === split.name && (task.failed_split[0] === stream.id || task.failed_split[0].includes("${"));
    /** @type {Record<string, string>} */
    const states = { running: "reading", failed: isBad ? "failed" : "blocked", finished: "finished" };
    const activity = task?.activity ?? (["STOPPED", "FAILED"].includes(connector.state) ? "stopped" : "starting");
    return { ...split, state: states[activity] ?? activity };
  });
  return { ...stream, splits };
}

/** @param {Pipeline} pipeline */
function drawDetails(pipeline) {
  const { name, connector, tasks, share_done: share, dead_letters: letters = [], recent_errors: errors = [] } = pipeline;
  if (byId("name").textContent !== name) {
    byId("name").textContent = name;
    streams = undefined;
    update(byId("charts"), []);
  }
  byId("outcome").textContent = outcomes.get(name) ?? "";
  const isIdle = ["PAUSED", "STOPPED"].includes(connector.state);
  for (const id of ["pause", "resume", "restart"]) byId(id).toggleAttribute("disabled", isIdle !== (id === "resume"));
  const failed = tasks.filter((task) => task.trace).map((task) => `Task ${task.id}: ${task.trace}`);
  const failures = [connector.trace, pipeline.file_error, ...failed].flatMap((text) => text ?? []);
  update(byId("failures"), failures.map((text) => element("p", "alert message", text)));

  const bar = element("progress", "");
  bar.value = pipeline.health.state === "finished" ? 1 : (share ?? 0);
  update(byId("backfill"), share === undefined ? [] : [element("label", "", element("b", "", "Backfill"), bar, `${Math.floor(bar.value * 100)}%`)]);

  const reasons = letters.map(({ reason, count, last_at: at }) => [count.toLocaleString("en"), utc(at), reason]);
  const total = counted(letters.reduce((sum, { count }) => sum + count, 0), "dead letter");
  const byReason = table([["Count", "number"], ["Last seen", "number"], ["Reason", "message"]], reasons, "");
  update(byId("dead-letters"), letters.length === 0 ? [] : [element("h3", "", `${total} since its tasks were assigned`), byReason]);

  if (streams === undefined) update(byId("lineage"), [element("p", "faint", "Reading the checkpoints…")]);
  else if (typeof streams === "string") update(byId("lineage"), [element("p", "alert message", `The shards cannot be shown: ${streams}`)]);
  else drawLineage(byId("lineage"), name, streams.map((stream) => withTaskStates(pipeline, stream)));

  const byWorker = tasks.toSorted((a, b) => a.worker_id.localeCompare(b.worker_id)).map((task, index, sorted) => {
    const worker = sorted[index - 1]?.worker_id === task.worker_id ? "" : task.worker_id || "No worker";
    return [worker, String(task.id), badge(task.activity ?? task.state), ...rateAndLag([task])];
  });
  update(byId("tasks"), [table([["Worker"], ["Task"], ["State"], ...RATE_AND_LAG], byWorker, "It has no tasks now.")]);
  const recent = errors.map(({ at, task, message }) => [utc(at), String(task), message]);
  update(byId("errors"), [table([["Last seen", "number"], ["Task"], ["Error", "message"]], recent, "None.")]);
}

function draw() {
  /** @type {[string, string?][]} */
  const columns = [["Pipeline"], ["Route", "wide"], ["Health", "fill"], ["Tasks running", "number wide"], ...RATE_AND_LAG];
  update(byId("pipelines"), [table(columns, pipelines.map(summary), "There are no pipelines.")]);
  const pipeline = chosen();
  byId("chosen").hidden = !pipeline;
  byId("unknown").textContent = !pipeline && location.hash.length > 1 ? `No such pipeline: ${location.hash.slice(1)}` : "";
  if (pipeline) drawDetails(pipeline);
}

async function refresh() {
  try {
    const cluster = await call("ui/pipelines");
    pipelines = /** @type {Pipeline[]} */ (cluster.pipelines).toSorted((a, b) => a.health.rank - b.health.rank);
    byId("cluster").textContent = `Cluster ${cluster.cluster}, ${counted(cluster.workers.length, "worker")}`;
    const fileErrors = /** @type {string[]} */ (cluster.file_errors);
    update(byId("file-errors"), fileErrors.map((text) => element("p", "alert message", `A pipeline file is not loaded: ${text}`)));
    trouble = cluster.is_cut_off ? "This worker is cut off from the cluster's Kafka, so what follows may be out of date." : "";
    refreshedAt = Date.now();
    draw();
  } catch (error) {
    trouble = `The last request has failed: ${explain(error)}`;
  }
  drawAlerts();
}

/**
 * Fetches a part of the chosen pipeline, and passes it on unless another was chosen meanwhile.
 * @param {string} part
 * @param {(result: any) => void} use Gets a string after an error.
 */
async function refreshPart(part, use) {
  const name = chosen()?.name;
  if (!name || document.hidden) return;
  const result = await call(`ui/pipelines/${encodeURIComponent(name)}/${part}`).catch(explain);
  if (name === chosen()?.name) use(result);
}

const refreshCharts = () => refreshPart("history", (history) => typeof history === "string" || drawCharts(byId("charts"), history));
const refreshLineage = () =>
  refreshPart("splits", (result) => {
    streams = result;
    draw();
  });

/** @param {() => Promise<void>} work */
async function repeat(work) {
  await work();
  setTimeout(repeat, INTERVAL, work);
}

for (const [verb, method, query] of [["pause", "PUT", ""], ["resume", "PUT", ""], ["restart", "POST", "?includeTasks=true"]]) {
  byId(verb).onclick = async () => {
    const name = byId("name").textContent ?? "";
    const asked = call(`connectors/${encodeURIComponent(name)}/${verb}${query}`, method);
    outcomes.set(name, await asked.then(() => `Asked the cluster to ${verb} it.`, explain));
    await refresh();
  };
}
addEventListener("hashchange", () => {
  draw();
  refreshCharts();
  refreshLineage();
});
document.addEventListener("visibilitychange", refresh);
// A hidden tab still refreshes, for the sake of its title. Its timers run too rarely to judge the age.
setInterval(() => document.hidden || drawAlerts(), 500);
await repeat(refresh);
repeat(refreshCharts);
repeat(refreshLineage);
