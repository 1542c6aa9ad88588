// Draws each stream's shards: the hash range from left to right, and children below their parents.

import { badge, element, update } from "./elements.js";

/** @typedef {{name: string, parents: string[], state: string, task: number, position: unknown, range: [number, number] | null}} Split */
/** @typedef {{id: string, name: string, splits: Split[]}} Stream */

const ROW = 32;

/** Past this many, shards are too narrow for gaps between them. */
const DENSE = 150;

/** @type {Record<string, string>} */
const STATES = { reading: "reading", waiting: "waiting for a parent", ended: "ended", new: "not begun" };

/** What the viewer has chosen in each stream. @type {Map<string, {zoom: number, split?: string}>} */
const views = new Map();

/**
 * @param {HTMLElement} parent
 * @param {Stream[]} streams
 */
export function drawLineage(parent, streams) {
  const redraw = () => update(parent, streams.map(draw));
  /** @param {Event} event */
  const viewOf = (event) => views.get(/** @type {HTMLElement} */ (event.target).closest("section")?.dataset.stream ?? "");
  parent.oninput = (event) => {
    const view = viewOf(event);
    if (view) view.zoom = 2 ** /** @type {HTMLInputElement} */ (event.target).valueAsNumber;
    redraw();
  };
  parent.onclick = (event) => {
    const [view, shard] = [viewOf(event), /** @type {HTMLElement} */ (event.target).closest(".shard")];
    if (view && shard instanceof HTMLElement) view.split = shard.dataset.name;
    redraw();
  };
  redraw();
}

/**
 * Each split's row: one below the lowest of its parents. A stream lists parents first.
 * @param {Split[]} splits
 * @returns {Map<string, number>}
 */
function rowsOf(splits) {
  const rows = new Map();
  for (const { name, parents } of splits) rows.set(name, Math.max(-1, ...parents.map((each) => rows.get(each) ?? -1)) + 1);
  return rows;
}

/**
 * @param {Split} split
 * @returns {string}
 */
function describe({ name, state, task, parents, position }) {
  const from = parents.length > 0 ? `, from ${parents.join(" and ")}` : "";
  return `${name}: ${STATES[state]}, task ${task}${from}${position ? `, at ${JSON.stringify(position)}` : ""}`;
}

/**
 * @param {Stream} stream
 * @returns {HTMLElement}
 */
function draw({ id, name, splits: listed }) {
  const view = views.get(id) ?? { zoom: 1 };
  views.set(id, view);
  const splits = listed.toSorted((a, b) => a.name.length - b.name.length);
  const rows = rowsOf(splits);
  const canvas = element("div", "canvas");
  canvas.style.width = `${view.zoom * 100}%`;
  canvas.style.height = `${([...rows.values()].reduce((a, b) => Math.max(a, b), 0) + 1) * ROW}px`;
  canvas.classList.toggle("dense", splits.length / view.zoom > DENSE);
  splits.forEach((split, index) => {
    const [from, to] = split.range ?? [index / splits.length, (index + 1) / splits.length];
    const label = element("b", "", split.name.replace(/^shardId-0*(?=\d)/, ""));
    const shard = element("div", `shard state ${split.state}`, label, element("span", "faint", ` ${split.state}`));
    const top = `${(rows.get(split.name) ?? 0) * ROW}px`;
    Object.assign(shard.style, { left: `${from * 100}%`, width: `${(to - from) * 100}%`, top, height: `${ROW - 2}px` });
    [shard.title, shard.dataset.name] = [describe(split), split.name];
    canvas.append(shard);
  });

  const counts = Object.entries(STATES).flatMap(([state, words]) => {
    const count = splits.filter((split) => split.state === state).length;
    return count > 0 ? [badge(state, `${count.toLocaleString("en")} ${words}`)] : [];
  });
  const zoom = element("input", "");
  Object.assign(zoom, { type: "range", min: "0", max: "8", defaultValue: "0" });
  const controls = splits.length > 20 ? [element("label", "faint", "Zoom ", zoom)] : [];
  const axis = splits[0]?.range ? ["0", "hash key", "2¹²⁸"].map((mark) => element("span", "", mark)) : [];
  const chosen = splits.find((split) => split.name === view.split);
  const section = element(
    "section",
    "stream",
    element("div", "heading", element("h3", "", splits[0]?.range ? `Shards of ${name}` : name), element("span", "", ...counts), ...controls),
    element("div", "window", canvas),
    element("div", "axis faint", ...axis),
    element("p", "message", chosen ? describe(chosen) : ""),
  );
  section.dataset.stream = id;
  return section;
}
