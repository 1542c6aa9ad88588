// Polls the cluster's status, draws it, and sends the buttons' requests to the REST API.

import { badge, byId, element, table, update } from "./elements.js";
import { drawLineage } from "./lineage.js";

/** @typedef {{records_per_second: number, lag_seconds: number}} Pace */
/** @typedef {{id: number, state: string, worker_id: string, trace?: string, pace?: Pace}} Task */
/**
 * @typedef {object} Pipeline
 * @property {string} name
 * @property {string} source
 * @property {string} sink
 * @property {{state: string, trace?: string}} connector
 * @property {Task[]} tasks
 * @property {string} [file_error]
 * @property {{at: string, task: number, message: string}[]} [recent_errors]
 */

const INTERVAL = 1500;
const PATIENCE = 100_000;

/** @type {Pipeline[]} */
let pipelines = [];

/** @returns {Pipeline | undefined} */
const chosen = () => pipelines.find(({ name }) => `#${name}` === location.hash) ?? pipelines[0];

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
const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

/**
 * The records a second of some tasks together, and their longest lag.
 * @param {Task[]} tasks
 * @returns {[string, string]}
 */
function pace(tasks) {
  if (tasks.every((task) => task.worker_id === "" || task.state === "PAUSED")) return ["–", "–"];
  const rate = tasks.reduce((sum, task) => sum + (task.pace?.records_per_second ?? 0), 0);
  const lag = Math.max(...tasks.map((task) => task.pace?.lag_seconds ?? 0));
  const [unit, seconds] = lag >= 7200 ? ["h", 3600] : lag >= 120 ? ["min", 60] : ["s", 1];
  return [rate.toLocaleString("en"), `${Math.floor(lag / seconds)} ${unit}`];
}

/**
 * @param {Pipeline} pipeline
 * @returns {import("./elements.js").Child[]}
 */
function summary({ name, source, sink, connector, tasks }) {
  const link = element("a", "", name);
  link.href = `#${name}`;
  link.ariaCurrent = name === chosen()?.name ? "true" : null;
  const worst = ["FAILED", "RESTARTING"].find((state) => tasks.some((task) => task.state === state));
  const running = `${tasks.filter((task) => task.state === "RUNNING").length} of ${tasks.length}`;
  return [link, `${source} → ${sink}`, badge(worst ?? connector.state), running, ...pace(tasks)];
}

function draw() {
  /** @type {[string, string][]} */
  const paces = [["Records read per second", "number"], ["Lag", "number"]];
  const all = table([["Pipeline"], ["Route"], ["State"], ["Tasks running", "number"], ...paces], pipelines.map(summary), "There are no pipelines.");
  update(byId("pipelines"), [all]);
  const pipeline = chosen();
  byId("chosen").hidden = !pipeline;
  if (!pipeline) return;

  const { name, connector, tasks, recent_errors: errors = [] } = pipeline;
  if (byId("name").textContent !== name) {
    [byId("name").textContent, byId("outcome").textContent] = [name, ""];
    update(byId("lineage"), [element("p", "faint", "Reading the checkpoints…")]);
  }
  const isIdle = ["PAUSED", "STOPPED"].includes(connector.state);
  for (const id of ["pause", "resume", "restart"]) byId(id).toggleAttribute("disabled", isIdle !== (id === "resume"));
  const failed = tasks.filter((task) => task.state === "FAILED").map((task) => `Task ${task.id}: ${task.trace}`);
  const failures = [connector.trace, pipeline.file_error, ...failed].flatMap((text) => text ?? []);
  update(byId("failures"), failures.map((text) => element("p", "alert message", text)));

  const byWorker = tasks.toSorted((a, b) => a.worker_id.localeCompare(b.worker_id)).map((task, index, sorted) => {
    const worker = sorted[index - 1]?.worker_id === task.worker_id ? "" : task.worker_id || "No worker";
    return [worker, String(task.id), badge(task.state), ...pace([task])];
  });
  update(byId("tasks"), [table([["Worker"], ["Task"], ["State"], ...paces], byWorker, "It has no tasks now.")]);
  const recent = errors.map(({ at, task, message }) => [`${at.slice(0, 19).replace("T", " ")} UTC`, String(task), message]);
  update(byId("errors"), [table([["Last seen", "number"], ["Task"], ["Error", "message"]], recent, "None.")]);
}

async function refresh() {
  try {
    const cluster = await call("ui/pipelines");
    pipelines = cluster.pipelines;
    byId("cluster").textContent = `Cluster ${cluster.cluster}, ${counted(cluster.workers.length, "worker")}`;
    byId("alert").textContent = cluster.is_cut_off ? "This worker is cut off from the cluster's Kafka, so what follows may be out of date." : "";
    draw();
  } catch (error) {
    byId("alert").textContent = `What follows may be out of date. The worker does not respond: ${explain(error)}`;
  }
}

async function refreshLineage() {
  const name = chosen()?.name;
  if (!name) return;
  const streams = await call(`ui/pipelines/${encodeURIComponent(name)}/splits`).catch(explain);
  if (name !== chosen()?.name) return;
  if (typeof streams === "string") update(byId("lineage"), [element("p", "alert message", `The shards cannot be shown: ${streams}`)]);
  else drawLineage(byId("lineage"), streams);
}

/** @param {() => Promise<void>} work */
async function repeat(work) {
  if (!document.hidden) await work();
  setTimeout(repeat, INTERVAL, work);
}

for (const [verb, method, query] of [["pause", "PUT", ""], ["resume", "PUT", ""], ["restart", "POST", "?includeTasks=true"]]) {
  byId(verb).onclick = async () => {
    const asked = call(`connectors/${encodeURIComponent(byId("name").textContent ?? "")}/${verb}${query}`, method);
    byId("outcome").textContent = await asked.then(() => `Asked the cluster to ${verb} it.`, explain);
    await refresh();
  };
}
addEventListener("hashchange", () => {
  draw();
  refreshLineage();
});
await repeat(refresh);
repeat(refreshLineage);
