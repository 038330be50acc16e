// The prompt, its settings and the examples.

import { byId, html } from "./dom.js";
import { EXAMPLES } from "./examples.js";
import { keep, recall } from "./storage.js";

const SLIDERS = ["k", "limit"];

/** Each prompt's button, with its text. What was typed gets one before it is replaced. */
const texts = new Map();
const typed = new Set();
let chosen = null;

export const question = () => ({
  prompt: byId("prompt").value,
  max_new_tokens: byId("limit").valueAsNumber,
});

export function setUpPrompt() {
  const prompt = byId("prompt");
  for (const [name, text] of Object.entries(EXAMPLES)) offer(name, text);
  restoreForm();
  if (!prompt.value) choose([...texts.keys()][0]);
  echoSliders();
  byId("ask").addEventListener("input", echoSliders);
  byId("ask").addEventListener("input", keepForm);
  prompt.addEventListener("input", () => typed.has(chosen) || press(null));
  prompt.addEventListener("keydown", (event) => {
    const isShortcut = event.key === "Enter" && (event.ctrlKey || event.metaKey);
    if (isShortcut && !event.repeat) byId("ask").requestSubmit();
  });
}

function echoSliders() {
  for (const id of SLIDERS) byId(`${id}-shown`).value = byId(id).value;
}

function keepForm() {
  keep("form", {
    values: ["prompt", ...SLIDERS].map((id) => [id, byId(id).value]),
    typed: [...typed].map((button) => texts.get(button)),
    chosen: chosen?.textContent,
  });
}

function restoreForm() {
  const form = recall("form");
  if (!form) return;
  for (const [id, value] of form.values) byId(id).value = value;
  for (const text of form.typed) offerTyped(text);
  press([...texts.keys()].find((button) => button.textContent === form.chosen) ?? null);
}

function offer(name, text) {
  const button = html("button", { type: "button", class: "small" }, name);
  button.addEventListener("click", () => choose(button));
  texts.set(button, text);
  byId("examples").append(button);
  return button;
}

function offerTyped(text) {
  const name = typed.size ? `Yours ${typed.size + 1}` : "Yours";
  typed.add(offer(name, text));
}

function choose(button) {
  const text = byId("prompt").value;
  if (text.trim() && ![...texts.values()].includes(text)) {
    if (typed.has(chosen)) texts.set(chosen, text);
    else offerTyped(text);
  }
  byId("prompt").value = texts.get(button);
  press(button);
  // Setting a value fires no event, and the form's listeners must hear of it.
  byId("ask").dispatchEvent(new Event("input"));
}

function press(button) {
  chosen = button;
  for (const each of texts.keys()) each.setAttribute("aria-pressed", each === button);
}
