// Runs one prompt through the lanes or through a sweep, and keeps the runs for the charts.

import { byId, show } from "./dom.js";
import { Lane } from "./lane.js";
import { question } from "./prompt.js";
import { Run, Trial } from "./run.js";

const SWEPT_LENGTHS = [1, 2, 3, 5, 7, 11, 15];
/** The first length runs twice, since its first run pays for the draft model's prefill. */
const SWEEP = [
  ["baseline"],
  ["auto"],
  ...[SWEPT_LENGTHS[0], ...SWEPT_LENGTHS].map((k) => ["speculative", k]),
];

export class Race {
  hasDraft = false;
  /** What the charts show. A sweep replaces it only once it is whole. */
  trial = new Trial(null);
  /** The question that the lanes answer, which a stopped run can leave ahead of the trial's. */
  #asked = new Trial(null);
  #daemon = null;
  /** The work in hand: {button, label, controller, run}. */
  #work = null;
  #onChange;

  constructor(onChange) {
    this.#onChange = onChange;
    const lane = (mode, title, about) => new Lane(mode, title, about, () => this.#compare([mode]));
    this.lanes = {
      baseline: lane("baseline", "Baseline", "The target alone: one pass for each token."),
      auto: lane("auto", "Tuner", "Picks the drafter and the length, token by token."),
      speculative: lane("speculative", "Fixed K", "The draft model always drafts K tokens."),
    };
    byId("lanes").append(...Object.values(this.lanes).map((each) => each.element));
    this.#toggle(byId("compare"), () => {
      // After the fixed K, the tuner would find the draft model's prefill already paid for.
      this.#compare(["baseline", "auto", ...(this.hasDraft ? ["speculative"] : [])]);
    });
    this.#toggle(byId("sweep"), () => this.#sweep());
    byId("show-rejected").addEventListener("change", (event) => {
      byId("lanes").classList.toggle("with-rejected", event.target.checked);
    });
    this.#drawLanes();
  }

  /** A restarted daemon may have other models, threads or kernels, so earlier runs are dropped. */
  meet(daemon) {
    const isOther = this.#daemon !== null && daemon !== this.#daemon;
    this.#daemon = daemon;
    if (!isOther) return;
    const lanes = Object.values(this.lanes).filter((lane) => lane.run !== this.#work?.run);
    byId("cleared").hidden = !this.trial.question;
    this.trial = new Trial(null);
    for (const lane of lanes) lane.hold(null);
    if (!this.#work) show(byId("sweep-note"));
    this.#drawLanes();
  }

  holdUp() {
    this.#work?.run?.holdUp();
  }

  #toggle(button, start) {
    button.addEventListener("click", (event) => {
      event.preventDefault();
      if (this.#work?.button === button) this.#work.controller.abort();
      else start();
    });
  }

  /** The modes take turns, so that none competes with another for the machine. */
  async #compare(modes) {
    if (!this.#begin(byId("compare"), "Stop")) return;
    const [asked, length] = [question(), byId("k").valueAsNumber];
    const stale = this.#asked.isOf(asked) ? modes : Object.keys(this.lanes);
    for (const mode of stale) this.lanes[mode].hold(null);
    this.#asked = new Trial(asked);
    for (const mode of modes) {
      const run = new Run(mode, length);
      this.lanes[mode].hold(run);
      if (!(await this.#play(run, asked, () => this.#drawLanes()))) break;
      if (!this.trial.isOf(asked)) {
        this.trial = new Trial(asked);
        show(byId("sweep-note"));
      }
      this.trial.add(run);
      this.#onChange(mode);
    }
    this.#end();
  }

  async #sweep() {
    if (!this.#begin(byId("sweep"), "Stop sweep")) return;
    const [trial, bar] = [new Trial(question()), byId("sweep-progress")];
    let run = null;
    Object.assign(bar, { hidden: false, max: SWEEP.length });
    for (const [at, [mode, length]] of SWEEP.entries()) {
      run = new Run(mode, length);
      const name = length ? `K = ${length}` : this.lanes[mode].title.toLowerCase();
      show(byId("sweep-note"), `Run ${at + 1} of ${SWEEP.length}: ${name}`);
      const advance = () => (bar.value = at + run.tokens / trial.question.max_new_tokens);
      if (!(await this.#play(run, trial.question, advance))) break;
      if (at && !this.#isOfThisDaemon(trial.baseline)) {
        Object.assign(run, { state: "failed", fault: "The daemon restarted." });
        break;
      }
      trial.add(run);
    }
    bar.hidden = true;
    show(byId("sweep-note"), run.isDone ? this.#adopt(trial) : this.#whyNoSweep(run));
    this.#end();
  }

  #adopt(trial) {
    this.trial = this.#asked = trial;
    for (const run of [trial.baseline, trial.auto, trial.fastestFixed]) {
      this.lanes[run.mode].hold(run);
    }
    this.#onChange("speculative");
    return `K = ${trial.fastestFixed.K} was the fastest in the sweep.`;
  }

  #whyNoSweep(run) {
    const why = run.state === "stopped" ? "Sweep stopped." : `Sweep failed. ${run.fault}`;
    return this.trial.byLength.size ? `${why} The chart keeps the runs from before it.` : why;
  }

  async #play(run, asked, onProgress) {
    this.#work.run = run;
    onProgress();
    await run.stream(asked, this.#work.controller.signal, onProgress);
    // A run can reach a new daemon before a poll does.
    if (run.isDone) this.meet(run.result.started_unix_seconds);
    return run.isDone;
  }

  #isOfThisDaemon(run) {
    return run.result.started_unix_seconds === this.#daemon;
  }

  #begin(button, stopLabel) {
    if (this.#work || !byId("ask").reportValidity()) return false;
    this.#work = { button, label: button.textContent, controller: new AbortController() };
    byId("cleared").hidden = true;
    show(button, stopLabel);
    this.#setButtons();
    return true;
  }

  #end() {
    show(this.#work.button, this.#work.label);
    this.#work = null;
    this.#setButtons();
    this.#drawLanes();
  }

  /** A button that is really disabled would drop the keyboard's focus. */
  #setButtons() {
    const own = Object.values(this.lanes).map((each) => each.button);
    for (const button of [byId("compare"), byId("sweep"), ...own]) {
      button.setAttribute("aria-disabled", Boolean(this.#work && this.#work.button !== button));
    }
  }

  #drawLanes() {
    const lanes = Object.values(this.lanes);
    const runs = lanes.map((lane) => lane.run).filter(Boolean);
    const speeds = runs.map((run) => run.isDone && run.tokensPerSecond).filter(Boolean);
    const isDecided = !this.#work && speeds.length > 1 && speeds.length === runs.length;
    const isFastest = (lane) => lane.run?.tokensPerSecond === Math.max(...speeds);
    const winner = isDecided ? lanes.find(isFastest) : null;
    for (const lane of lanes) lane.draw(this.lanes.baseline.run, Math.min(...speeds), winner);
  }
}
