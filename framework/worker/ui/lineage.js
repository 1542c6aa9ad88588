// Draws each stream's shards: the hash range from left to right, and the live shards on top.

import { badge, duration, element, update } from "./elements.js";

/**
 * @typedef {object} Split
 * @property {string} name
 * @property {string[]} parents
 * @property {string} state
 * @property {number} task
 * @property {unknown} position
 * @property {[number, number] | null} range
 * @property {number | null} unread_seconds How old its oldest unread record can be.
 */
/** @typedef {{id: string, name: string, splits: Split[]}} Stream */
/** What the viewer has chosen in a stream. @typedef {{zoom: number, split?: string}} View */

const ROW = 32;

/** Past this many, shards are too narrow for gaps between them. */
const DENSE = 150;

/** @type {Record<string, string>} */
const STATES = {
  failed: "with a bad record",
  blocked: "with a failed task",
  restarting: "restarting",
  reading: "reading",
  starting: "starting",
  paused: "paused",
  stopped: "stopped",
  waiting: "waiting for a parent",
  finished: "finished",
  new: "not begun",
  ended: "ended",
};

/** By pipeline and stream. @type {Map<string, View>} */
const views = new Map();

/**
 * @param {string} key
 * @returns {View}
 */
function viewOf(key) {
  const view = views.get(key) ?? { zoom: 1 };
  views.set(key, view);
  return view;
}

/**
 * @param {HTMLElement} parent
 * @param {string} pipeline
 * @param {Stream[]} streams
 */
export function drawLineage(parent, pipeline, streams) {
  const redraw = () => update(parent, streams.map((stream) => draw(`${pipeline} ${stream.id}`, stream)));
  /** @param {Event} event */
  const viewAt = (event) => viewOf(/** @type {HTMLElement} */ (event.target).closest("section")?.dataset.view ?? "");
  parent.oninput = (event) => {
    viewAt(event).zoom = 2 ** /** @type {HTMLInputElement} */ (event.target).valueAsNumber;
    redraw();
  };
  /** @param {Event} event */
  const choose = (event) => {
    const shard = /** @type {HTMLElement} */ (event.target).closest(".shard");
    if (shard instanceof HTMLElement) viewAt(event).split = shard.dataset.name;
    redraw();
  };
  parent.onclick = choose;
  // A stream is one stop for the Tab key, and the arrow keys move between its shards.
  parent.onkeydown = (event) => {
    const shard = /** @type {HTMLElement} */ (event.target).closest(".shard");
    const next = { ArrowLeft: shard?.previousElementSibling, ArrowRight: shard?.nextElementSibling }[event.key];
    if (!(next instanceof HTMLElement)) return;
    event.preventDefault();
    next.focus();
    next.click();
  };
  redraw();
}

/**
 * Each split's row. The live splits come first, with children below their parents. The ended ones
 * follow, with the newest first.
 * @param {Split[]} splits Parents come before their children.
 * @returns {Map<string, number>}
 */
function rowsOf(splits) {
  /** @type {Map<string, number>} */
  const rows = new Map();
  let liveRows = 0;
  for (const { name, parents } of splits.filter((split) => split.state !== "ended")) {
    const row = Math.max(-1, ...parents.map((each) => rows.get(each) ?? -1)) + 1;
    rows.set(name, row);
    liveRows = Math.max(liveRows, row + 1);
  }
  /** @type {Map<string, number>} */
  const lowest = new Map();
  for (const { name, parents } of splits.filter((split) => split.state === "ended").reverse()) {
    const row = lowest.get(name) ?? liveRows;
    rows.set(name, row);
    for (const parent of parents) lowest.set(parent, Math.max(lowest.get(parent) ?? 0, row + 1));
  }
  return rows;
}

/**
 * @param {Split} split
 * @returns {string}
 */
function describe({ name, state, task, parents, position, unread_seconds: unread }) {
  const from = parents.length > 0 ? `, from ${parents.join(" and ")}` : "";
  const isIdle = ["failed", "blocked", "paused", "stopped"].includes(state);
  const behind = isIdle && unread !== null ? `, up to ${duration(unread)} behind` : "";
  return `${name}: ${STATES[state]}, task ${task}${from}${behind}${position ? `, at ${JSON.stringify(position)}` : ""}`;
}

/**
 * @param {string} key
 * @param {Stream} stream
 * @returns {HTMLElement}
 */
function draw(key, { name, splits: listed }) {
  const view = viewOf(key);
  const splits = listed.toSorted((a, b) => a.name.length - b.name.length);
  const rows = rowsOf(splits);
  const canvas = element("div", "canvas");
  canvas.style.width = `${view.zoom * 100}%`;
  canvas.style.height = `${([...rows.values()].reduce((a, b) => Math.max(a, b), 0) + 1) * ROW}px`;
  canvas.classList.toggle("dense", splits.length / view.zoom > DENSE);
  const chosen = splits.find((split) => split.name === view.split) ?? splits.find((split) => split.state === "failed");
  const tabStop = chosen ?? splits.find((split) => split.state !== "ended") ?? splits[0];
  splits.forEach((split, index) => {
    const [from, to] = split.range ?? [index / splits.length, (index + 1) / splits.length];
    const label = element("b", "", split.name.replace(/^shardId-0*(?=\d)/, ""));
    const shard = element("button", `shard state ${split.state}`, label, element("span", "faint", ` ${split.state}`));
    const top = `${(rows.get(split.name) ?? 0) * ROW}px`;
    Object.assign(shard.style, { left: `${from * 100}%`, width: `${(to - from) * 100}%`, top, height: `${ROW - 2}px` });
    [shard.title, shard.dataset.name, shard.tabIndex] = [describe(split), split.name, split === tabStop ? 0 : -1];
    canvas.append(shard);
  });

  const counts = Object.entries(STATES).flatMap(([state, words]) => {
    const count = splits.filter((split) => split.state === state).length;
    return count > 0 ? [badge(state, `${count.toLocaleString("en")} ${words}`)] : [];
  });
  const zoom = element("input", "");
  Object.assign(zoom, { type: "range", min: "0", max: "8", defaultValue: String(Math.log2(view.zoom)) });
  const controls = splits.length > 20 ? [element("label", "faint", "Zoom ", zoom)] : [];
  const axis = splits[0]?.range ? ["0", "hash key", "2¹²⁸"].map((mark) => element("span", "", mark)) : [];
  const section = element(
    "section",
    "stream",
    element("div", "heading", element("h3", "", splits[0]?.range ? `Shards of ${name}` : name), element("span", "", ...counts), ...controls),
    element("div", "window", canvas),
    element("div", "axis faint", ...axis),
    element("p", "message", chosen ? describe(chosen) : ""),
  );
  section.dataset.view = key;
  return section;
}
