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
 * Leaves what has not changed alone, so that selections and the focus survive.
 * @param {Node} parent
 * @param {Node[]} children
 */
export function update(parent, children) {
  children.forEach((child, index) => {
    const old = parent.childNodes[index];
    if (!old) {
      parent.appendChild(child);
    } else if (!old.cloneNode().isEqualNode(child.cloneNode())) {
      parent.replaceChild(child, old);
    } else if (!old.isEqualNode(child)) {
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
  const titles = columns.map(([title, classes]) => element("th", classes === "number" ? classes : "", title));
  const lines = rows.map((row) => element("tr", "", ...row.map((cell, at) => element("td", columns[at][1] ?? "", cell))));
  return element("table", "", element("thead", "", element("tr", "", ...titles)), element("tbody", "", ...lines));
}
