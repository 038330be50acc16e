// Runs one prompt through the lanes, and remembers its runs for the charts.

import { byId, html } from "./dom.js";
import { EXAMPLES } from "./examples.js";
import { Lane } from "./lane.js";
import { positionsOf } from "./theory.js";

const SWEPT_LENGTHS = [1, 2, 3, 5, 7, 11, 15];

export class Race {
  hasDraft = false;
  /** The latest result at each K, the newest last. */
  #byLength = new Map();
  #question = "";
  #running = null;
  #onResult;

  constructor(onResult) {
    this.#onResult = onResult;
    const lane = (mode, title, about) => new Lane(mode, title, about, () => this.#run([[mode]]));
    this.lanes = {
      baseline: lane("baseline", "Baseline", "The target alone: one pass for each token."),
      auto: lane("auto", "Tuner", "Picks the drafter and the length, token by token."),
      speculative: lane("speculative", "Fixed K", "The draft model always drafts K tokens."),
    };
    byId("lanes").append(...Object.values(this.lanes).map((each) => each.element));
    this.#listen();
    this.#compareLanes();
  }

  latestPositions() {
    const result = [...this.#byLength.values()].at(-1);
    return result ? positionsOf(result.rounds, result.gamma) : [];
  }

  allPositions() {
    return [...this.#byLength.values()].flatMap((each) => positionsOf(each.rounds, each.gamma));
  }

  speedupsByLength() {
    return [...this.#byLength]
      .map(([k, each]) => [k, this.#speedup(each)])
      .filter(([, ratio]) => ratio);
  }

  tunerSpeedup() {
    return this.#speedup(this.lanes.auto.result);
  }

  #speedup(result) {
    return result?.tokensPerSecond / this.lanes.baseline.result?.tokensPerSecond || null;
  }

  #listen() {
    const [form, prompt] = [byId("ask"), byId("prompt")];
    prompt.value ||= Object.values(EXAMPLES)[0];
    for (const [name, text] of Object.entries(EXAMPLES)) {
      const button = html("button", { type: "button", class: "small" }, name);
      button.addEventListener("click", () => (prompt.value = text));
      byId("examples").append(button);
    }
    const echo = () => ["k", "limit"].forEach((id) => (byId(`${id}-shown`).value = byId(id).value));
    form.addEventListener("input", echo);
    echo();
    prompt.addEventListener("keydown", (event) => {
      if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) byId("compare").click();
    });
    byId("compare").addEventListener("click", (event) => {
      event.preventDefault();
      if (this.#running) return this.#running.abort();
      // After the fixed K, the tuner would find the draft model's prefill already paid for.
      this.#run([["baseline"], ["auto"], ...(this.hasDraft ? [["speculative"]] : [])]);
    });
    byId("sweep").addEventListener("click", () => {
      // The first length runs twice, since the first run pays for the draft model's prefill.
      const lengths = [SWEPT_LENGTHS[0], ...SWEPT_LENGTHS];
      this.#run([["baseline"], ...lengths.map((k) => ["speculative", k])]);
    });
    byId("show-rejected").addEventListener("change", (event) => {
      byId("lanes").classList.toggle("with-rejected", event.target.checked);
    });
  }

  /** Takes [mode, K] pairs in turn, so that none competes with another for the machine. */
  async #run(turns) {
    if (this.#running || !byId("ask").reportValidity()) return;
    const body = { prompt: byId("prompt").value, max_new_tokens: byId("limit").valueAsNumber };
    const chosenLength = byId("k").valueAsNumber;
    this.#begin(JSON.stringify(body));
    for (const [mode] of turns) this.lanes[mode].clear();
    this.#setRunning(new AbortController());
    for (const [mode, K = chosenLength] of turns) {
      const lane = this.lanes[mode];
      if (mode === "speculative") lane.heading.textContent = `Fixed K = ${K}`;
      await lane.run({ ...body, K }, this.#running.signal, () => this.#compareLanes());
      if (!lane.result) break;
      if (mode === "speculative") {
        this.#byLength.delete(K);
        this.#byLength.set(K, lane.result);
      }
      this.#onResult(mode);
    }
    this.#setRunning(null);
  }

  /** Runs of another prompt, or to another length, say nothing of this one. */
  #begin(question) {
    if (question === this.#question) return;
    this.#question = question;
    this.#byLength.clear();
    for (const lane of Object.values(this.lanes)) lane.clear();
    this.#onResult(null);
  }

  #setRunning(controller) {
    this.#running = controller;
    byId("compare").textContent = controller ? "Stop" : "Compare";
    // A button that is really disabled would drop the keyboard's focus.
    for (const button of [byId("sweep"), ...Object.values(this.lanes).map((each) => each.button)]) {
      button.setAttribute("aria-disabled", Boolean(controller));
    }
    this.#compareLanes();
  }

  #compareLanes() {
    const lanes = Object.values(this.lanes);
    const fastest = Math.max(...lanes.map((each) => each.tokensPerSecond || 0));
    for (const lane of lanes) lane.compare(this.lanes.baseline, fastest);
  }
}
