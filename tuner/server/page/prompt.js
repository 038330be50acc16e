// The prompt, its settings and the examples.

import { byId, html } from "./dom.js";
import { EXAMPLES } from "./examples.js";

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
  if (!prompt.value) choose([...texts.keys()][0]);
  const echo = () => ["k", "limit"].forEach((id) => (byId(`${id}-shown`).value = byId(id).value));
  byId("ask").addEventListener("input", echo);
  echo();
  prompt.addEventListener("input", () => typed.has(chosen) || press(null));
  prompt.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) byId("compare").click();
  });
}

function offer(name, text) {
  const button = html("button", { type: "button", class: "small" }, name);
  button.addEventListener("click", () => choose(button));
  texts.set(button, text);
  byId("examples").append(button);
  return button;
}

function choose(button) {
  const text = byId("prompt").value;
  if (text.trim() && ![...texts.values()].includes(text)) {
    if (typed.has(chosen)) texts.set(chosen, text);
    else typed.add(offer(typed.size ? `Yours ${typed.size + 1}` : "Yours", text));
  }
  byId("prompt").value = texts.get(button);
  press(button);
}

function press(button) {
  chosen = button;
  for (const each of texts.keys()) each.setAttribute("aria-pressed", each === button);
}
