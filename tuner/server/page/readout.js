// Spells out a chart's values, one at a time, for a mouse, a finger or the arrow keys.

import { html, show } from "./dom.js";

const HINT = "Point, tap or use the arrow keys for values.";
const readouts = new WeakMap();

/** Draws `picture` in `holder`. Each element with `data-value` in it can be picked. */
export function showWithReadout(holder, name, picture, ...below) {
  if (!readouts.has(holder)) readouts.set(holder, new Readout(name));
  readouts.get(holder).draw(holder, picture, below);
}

class Readout {
  #at = null;

  /** The frame outlives each picture, so a redraw leaves the keyboard's focus where it is. */
  constructor(name) {
    const label = `${name}. The arrow keys read its values.`;
    const group = { role: "application", "aria-label": label, tabindex: 0 };
    this.frame = html("div", { class: "frame", ...group });
    this.below = html("div", {});
    this.line = html("p", { class: "readout" });
    this.frame.addEventListener("keydown", (event) => this.#onKey(event));
    this.frame.addEventListener("focus", () => {
      this.line.setAttribute("aria-live", "polite");
      this.#pick(this.#at ?? 0);
    });
    this.frame.addEventListener("blur", () => this.line.removeAttribute("aria-live"));
    for (const type of ["pointerdown", "pointermove"]) {
      this.frame.addEventListener(type, ({ clientX, clientY }) => {
        // Not the event's target: a finger that slides keeps the one that it first touched.
        const under = document.elementFromPoint(clientX, clientY)?.closest("[data-value]");
        if (this.#items.includes(under)) this.#pick(this.#items.indexOf(under));
      });
    }
  }

  draw(holder, picture, below) {
    if (this.frame.parentNode !== holder) holder.replaceChildren(this.frame, this.below, this.line);
    this.#unmark();
    show(this.frame, picture);
    show(this.below, ...below);
    this.#pick(this.#at);
  }

  get #items() {
    return [...this.frame.querySelectorAll("[data-value]")];
  }

  #unmark() {
    this.frame.querySelector("[data-picked]")?.removeAttribute("data-picked");
  }

  #pick(at) {
    const item = this.#items[at];
    this.#at = item ? at : null;
    this.#unmark();
    item?.setAttribute("data-picked", "");
    this.line.classList.toggle("hint", !item);
    show(this.line, item?.dataset.value ?? HINT);
  }

  #onKey(event) {
    const [items, at] = [this.#items, this.#at ?? 0];
    const row = items[at]?.closest("tr")?.querySelectorAll("[data-value]").length ?? 1;
    const moves = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -row, ArrowDown: row };
    const move = { ...moves, Home: -Infinity, End: Infinity }[event.key];
    if (!move || event.altKey || event.metaKey) return;
    event.preventDefault();
    this.#pick(Math.max(0, Math.min(items.length - 1, at + move)));
  }
}
