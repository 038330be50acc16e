// One answer and its figures, and the set of answers that may be compared with each other.

import { generate } from "./api.js";
import { acceptance, positionsOf } from "./theory.js";

/** The browser may share its cores with the models, so it draws at one pace whatever theirs. */
const DRAW_MS = 125;

export const DISTURBED =
  "The run was disturbed: the daemon served other requests during it, so its speed does not " +
  "count. Run it again when the daemon is idle.";

export class Run {
  /** The `tokens` events so far, each with its round's `proposed` and `accepted`. */
  passes = [];
  tokens = 0;
  /** "running", then "done", "disturbed", "stopped" or "failed". Only "done" is compared. */
  state = "running";
  /** The baseline that it is measured against. Once set, it stays. */
  baseline = null;
  result = null;
  fault = "";
  #wasHeldUp = false;

  constructor(mode, K) {
    Object.assign(this, { mode, K });
  }

  async stream(question, signal, onProgress) {
    const timer = setInterval(onProgress, DRAW_MS);
    try {
      const body = { ...question, mode: this.mode, K: this.K };
      for await (const event of generate(body, signal)) this.#take(event);
      if (this.#wasHeldUp) throw new Error("The daemon paused during this run. Run it again.");
      this.state = this.result.disturbed_steps ? "disturbed" : "done";
    } catch (error) {
      this.state = signal.aborted ? "stopped" : "failed";
      this.fault = error.message;
    }
    clearInterval(timer);
  }

  /** After the first token, a pause would count against its setting. */
  holdUp() {
    this.#wasHeldUp ||= this.passes.length > 0;
  }

  get isDone() {
    return this.state === "done";
  }

  /** Whether the answer is whole, though other requests may have spoilt its timing. */
  get isAnswered() {
    return this.isDone || this.state === "disturbed";
  }

  /** The first token comes with the prompt, so every figure is counted from there. */
  get tokensPerSecond() {
    return (1000 * (this.tokens - 1)) / this.passes.at(-1)?.decode_time_ms;
  }

  get tokensPerPass() {
    return (this.tokens - 1) / (this.passes.length - 1);
  }

  /** A token's share of one part of the time. */
  tokenSeconds(part) {
    return this.result.time_split_ms[part] / 1000 / (this.tokens - 1);
  }

  /** The measured speed-up. Nothing else on the page works it out. */
  get speedup() {
    return this.baseline ? this.tokensPerSecond / this.baseline.tokensPerSecond : NaN;
  }

  #take(event) {
    if (event.type === "tokens") {
      this.passes.push({ ...event, proposed: 0, accepted: 0 });
      this.tokens += event.count;
    }
    if (event.type === "round") Object.assign(this.passes.at(-1), event);
    if (event.type === "done") this.result = event;
  }
}

/** Finished runs of one question. */
export class Trial {
  /** The baseline for the runs to come. */
  baseline = null;
  auto = null;
  byLength = new Map();

  constructor(question) {
    this.question = question;
  }

  isOf({ prompt, max_new_tokens }) {
    return prompt === this.question?.prompt && max_new_tokens === this.question.max_new_tokens;
  }

  add(run) {
    if (run.mode === "speculative") this.byLength.set(run.K, run);
    else this[run.mode] = run;
    const compared = [this.auto, ...this.byLength.values()].filter(Boolean);
    for (const each of compared) each.baseline ??= this.baseline;
  }

  /** Of all its runs at a fixed K together, so that every chart has the same α. */
  get positions() {
    const rounds = [...this.byLength.values()].flatMap((run) => run.passes);
    return positionsOf(rounds, Math.max(0, ...this.byLength.keys()));
  }

  get alpha() {
    return acceptance(this.positions);
  }

  get fastestFixed() {
    return [...this.byLength.values()].sort((a, b) => b.tokensPerSecond - a.tokensPerSecond)[0];
  }
}
