// Helpers that build the page's elements. Strings only ever become text nodes, never HTML.

/** @typedef {Node | string} Child */

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {string} classes
 * @param {Child[]} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
export function element(tag, classes, ...children) {
  const made = document.createElement(tag);
  made.className = classes;
  made.append(...children);
  return made;
}

/**
 * @param {string} id
 * @returns {HTMLElement}
 */
export function byId(id) {
  return /** @type {HTMLElement} */ (document.getElementById(id));
}

/**
 * @param {Element} from
 * @param {Element} to
 */
function copyAttributes(from, to) {
  for (const name of to.getAttributeNames()) if (!from.hasAttribute(name)) to.removeAttribute(name);
  for (const { name, value } of from.attributes) {
    // The page's security policy forbids setting the attribute `style`.
    if (name === "style" && to instanceof HTMLElement) to.style.cssText = value;
    else if (to.getAttribute(name) !== value) to.setAttribute(name, value);
  }
}

/**
 * Keeps the existing elements where it can, so that selections and the focus survive.
 * @param {Node} parent
 * @param {Node[]} children
 */
export function update(parent, children) {
  children.forEach((child, index) => {
    const old = parent.childNodes[index];
    if (!old) {
      parent.appendChild(child);
    } else if (!(old instanceof Element && child instanceof Element && old.tagName === child.tagName)) {
      if (!old.isEqualNode(child)) parent.replaceChild(child, old);
    } else if (!old.isEqualNode(child)) {
      copyAttributes(child, old);
      update(old, [...child.childNodes]);
    }
  });
  while (parent.childNodes.length > children.length) parent.lastChild?.remove();
}

/**
 * @param {string} state
 * @param {string} [text]
 * @returns {HTMLElement}
 */
export function badge(state, text = state.toLowerCase()) {
  return element("span", `state ${state.toLowerCase()}`, text);
}

/**
 * @param {[title: string, classes?: string][]} columns
 * @param {Child[][]} rows
 * @param {string} otherwise What to say if there is no row.
 * @returns {HTMLElement}
 */
export function table(columns, rows, otherwise) {
  if (rows.length === 0) return element("div", "faint", otherwise);
  const titles = columns.map(([title, classes]) => element("th", classes?.replace("message", "") ?? "", title));
  const lines = rows.map((row) => element("tr", "", ...row.map((cell, at) => element("td", columns[at][1] ?? "", cell))));
  return element("table", "", element("thead", "", element("tr", "", ...titles)), element("tbody", "", ...lines));
}

/**
 * @param {number} seconds
 * @returns {string}
 */
export function duration(seconds) {
  const [unit, size] = seconds >= 7200 ? ["h", 3600] : seconds >= 120 ? ["min", 60] : ["s", 1];
  return `${Math.floor(seconds / size)} ${unit}`;
}

/**
 * A rate below 1 keeps its decimals, so that it does not look like none.
 * @param {number} perSecond
 * @returns {string}
 */
export function rate(perSecond) {
  return perSecond.toLocaleString("en", { maximumFractionDigits: perSecond < 1 ? 2 : 0 });
}
