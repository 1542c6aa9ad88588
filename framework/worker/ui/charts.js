// Draws a pipeline's rate and lag over the last minutes.

import { duration, element, rate, update } from "./elements.js";

/** @typedef {{at: number, records_per_second: number, lag_seconds: number}} Point */

const SECONDS = 900;
const HEIGHT = 100;

/** Points that are further apart than this many seconds are not joined. */
const GAP = 12;

/**
 * @param {string} tag
 * @param {Record<string, string>} attributes
 * @param {Node[]} children
 * @returns {SVGElement}
 */
function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

/**
 * @param {string} title
 * @param {[number, number][]} points The age in seconds and the value of each point, oldest first.
 * @param {(value: number) => string} format
 * @returns {HTMLElement}
 */
function chart(title, points, format) {
  const highest = Math.max(0, ...points.map(([, value]) => value));
  // A short history is stretched to a full minute.
  const span = Math.min(SECONDS, Math.max(1, Math.ceil((points[0]?.[0] ?? 0) / 60)) * 60);
  const steps = points.map(([age, value], index) => {
    const command = index > 0 && points[index - 1][0] - age <= GAP ? "L" : "M";
    return `${command}${span - age} ${(HEIGHT * (1 - value / (highest || 1))).toFixed(1)}h0`;
  });
  const label = `${title}, at most ${format(highest)}`;
  const frame = { viewBox: `0 -3 ${span} ${HEIGHT + 6}`, preserveAspectRatio: "none", role: "img", "aria-label": label };
  return element(
    "figure",
    "",
    element("figcaption", "axis", element("b", "", title), element("span", "faint", `at most ${format(highest)}`)),
    shape("svg", frame, shape("path", { d: steps.join("") })),
    element("div", "axis faint", element("span", "", `${span / 60} min ago`), element("span", "", "now")),
  );
}

/**
 * @param {HTMLElement} parent
 * @param {{now: number, points: Point[]}} history
 */
export function drawCharts(parent, { now, points }) {
  const recent = points.filter(({ at }) => now - at <= SECONDS);
  update(parent, [
    chart("Records read per second", recent.map((point) => [now - point.at, point.records_per_second]), rate),
    chart("Lag", recent.map((point) => [now - point.at, point.lag_seconds]), duration),
  ]);
}
