// Elements are built, never parsed, so whatever a prompt or a model says stays text.

export const byId = (id) => document.getElementById(id);

/** The value of a group of radio buttons. */
export const chosen = (id) => byId(id).querySelector(":checked").value;

export const choose = (id, value) => (byId(id).querySelector(`[value="${value}"]`).checked = true);

export const html = (tag, ...rest) => fill(document.createElement(tag), ...rest);

export const svg = (tag, ...rest) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), ...rest);

/** An attribute named --like-this is set as a CSS property: the policy forbids `style`. */
function fill(element, attributes = {}, ...children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("--")) element.style.setProperty(name, value);
    else element.setAttribute(name, value);
  }
  element.append(...children.flat().filter((child) => child || child === 0));
  return element;
}

/** Leaves equal content alone, so that polling does not take away a selection or a tooltip. */
export function show(parent, ...children) {
  const fresh = html("div", {}, ...children);
  if (fresh.innerHTML !== parent.innerHTML) parent.replaceChildren(...fresh.childNodes);
}

/** A double click or a held key is one press, or its second half would undo its first. */
export function onPress(button, act) {
  button.addEventListener("click", (event) => {
    event.preventDefault();
    if (event.detail <= 1) act();
  });
  button.addEventListener("keydown", (event) => {
    if (event.repeat && event.key === "Enter") event.preventDefault();
  });
}

/** Opens a modal dialog, and gives the value of the button that closed it. */
export function ask(dialog) {
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    // The event comes late, so it may belong to the time before.
    dialog.onclose = () => dialog.open || resolve(dialog.returnValue);
  });
}

export const NONE = "–";

const QUOTED_CHARACTERS = 28;

/** Enough of a prompt to know it by, in quotation marks. */
export function quoted(prompt) {
  const characters = [...prompt.trim().slice(0, 4 * QUOTED_CHARACTERS)];
  const opening = characters.slice(0, QUOTED_CHARACTERS).join("").trimEnd();
  return characters.length > QUOTED_CHARACTERS ? `“${opening}…”` : `“${opening}”`;
}

export const count = (number) => number.toLocaleString("en");

export const plural = (number, noun, many = `${noun}s`) =>
  `${count(number)} ${number === 1 ? noun : many}`;

export const times = (ratio) => (Number.isFinite(ratio) ? `${ratio.toFixed(2)}×` : NONE);

export const percent = (share) => (Number.isFinite(share) ? `${Math.round(100 * share)}%` : NONE);

export const rate = (speed) => (Number.isFinite(speed) ? speed.toFixed(speed < 100 ? 1 : 0) : NONE);

export function duration(seconds) {
  if (!Number.isFinite(seconds)) return NONE;
  if (seconds >= 120) return `${count(Math.round(seconds / 60))} min`;
  if (seconds >= 1) return `${rate(seconds)} s`;
  return seconds >= 1e-3 ? `${rate(seconds * 1e3)} ms` : `${Math.round(seconds * 1e6)} µs`;
}
