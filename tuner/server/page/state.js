// Whether the daemon answers, in a word at the top and in a sentence where that needs one.

import { byId, duration, plural, show } from "./dom.js";

/** No pass should take this long, though a chunk of a long prompt may. */
const LONG_STEP_SECONDS = 20;

let answeredAt = null;

export function showAnswering({ is_frozen, load, restored }) {
  answeredAt = new Date();
  if (load.step_seconds > LONG_STEP_SECONDS && !load.prefills.length) {
    const words = `One step has run for ${duration(load.step_seconds)}, so nothing is generated.`;
    set("Waiting", `${words} The daemon’s log may say what it waits for.`, true);
  } else set(is_frozen ? "Frozen" : "Live", "", true);
  show(byId("freeze"), is_frozen ? "Unfreeze" : "Freeze");
  byId("frozen").hidden = !is_frozen;
  byId("restored").hidden = !restored;
  show(byId("restored-tokens"), restored && plural(restored.tokens, "token"));
}

export function showTrouble(error) {
  const other = error.status === 503 ? "Loading" : "Offline";
  const state = error.kind === "silent" ? "Not answering" : other;
  const since = answeredAt?.toLocaleTimeString([], { hourCycle: "h23" });
  const stale = since ? ` The figures below are from ${since}.` : "";
  set(state, `${error.message}${stale} This page keeps trying.`, false);
}

function set(state, words, isAnswering) {
  show(byId("state"), state);
  show(byId("trouble"), words);
  byId("trouble").hidden = !words;
  document.body.dataset.state = state.toLowerCase();
  document.body.classList.toggle("stale", !isAnswering);
  byId("freeze").disabled = byId("reset").disabled = !isAnswering;
}
