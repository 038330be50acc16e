// Runs one prompt through the lanes or through a sweep, and keeps the runs for the charts.

import { byId, onPress, plural, quoted, show } from "./dom.js";
import { Lane } from "./lane.js";
import { question } from "./prompt.js";
import { DISTURBED, Run, Trial } from "./run.js";

const SWEPT_LENGTHS = [1, 2, 3, 5, 7, 11, 15];
/** The first length runs twice, since its first run pays for the draft model's prefill. */
const SWEEP = [
  ["baseline"],
  ["auto"],
  ...[SWEPT_LENGTHS[0], ...SWEPT_LENGTHS].map((k) => ["speculative", k]),
];

const described = ({ prompt, max_new_tokens }) =>
  `${quoted(prompt)}, at up to ${plural(max_new_tokens, "token")}`;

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
    this.#toggle(byId("compare"), () => this.#compareAll());
    this.#toggle(byId("sweep"), () => this.#sweep());
    byId("ask").addEventListener("submit", (event) => {
      event.preventDefault();
      this.#compareAll();
    });
    byId("ask").addEventListener("input", () => this.#markEarlier());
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
    onPress(button, () => {
      if (this.#work?.button === button) this.#work.controller.abort();
      else start();
    });
  }

  /** After the fixed K, the tuner would find the draft model's prefill already paid for. */
  #compareAll() {
    this.#compare(["baseline", "auto", ...(this.hasDraft ? ["speculative"] : [])]);
  }

  /** The modes take turns, so that none competes with another for the machine. */
  async #compare(modes) {
    if (!this.#begin(byId("compare"), "Stop")) return;
    const [asked, length] = [question(), byId("k").valueAsNumber];
    const stale = this.#asked.isOf(asked) ? modes : Object.keys(this.lanes);
    for (const mode of stale) this.lanes[mode].hold(null);
    this.#asked = new Trial(asked);
    if (modes.includes("baseline")) this.trial.baseline = null;
    for (const mode of modes) {
      const run = new Run(mode, length);
      this.lanes[mode].hold(run);
      await this.#play(run, asked, () => this.#drawLanes());
      if (!run.isAnswered) break;
      if (run.isDone) this.#chart(run, asked);
    }
    this.#end();
  }

  #chart(run, asked) {
    const isNewQuestion = !this.trial.isOf(asked);
    const replacesLength = run.mode === "speculative" && this.trial.byLength.has(run.K);
    if (isNewQuestion) this.trial = new Trial(asked);
    // The sweep's verdict goes with the runs that it rests on.
    if (isNewQuestion || replacesLength) show(byId("sweep-note"));
    this.trial.add(run);
    this.#onChange(run.mode);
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
      await this.#play(run, trial.question, advance);
      if (!run.isDone) break;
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
    const fault = run.state === "disturbed" ? DISTURBED : run.fault;
    const why = run.state === "stopped" ? "Sweep stopped." : `Sweep failed. ${fault}`;
    return this.trial.byLength.size ? `${why} The chart keeps the runs from before it.` : why;
  }

  async #play(run, asked, onProgress) {
    this.#work.run = run;
    onProgress();
    await run.stream(asked, this.#work.controller.signal, onProgress);
    // A run can reach a new daemon before a poll does.
    if (run.isAnswered) this.meet(run.result.started_unix_seconds);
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
    const baseline = this.lanes.baseline.run;
    const isOneRace = runs.every((run) => !run.baseline || run.baseline === baseline);
    const areAllTimed = speeds.length > 1 && speeds.length === runs.length;
    const isDecided = !this.#work && areAllTimed && isOneRace;
    const isFastest = (lane) => lane.run?.tokensPerSecond === Math.max(...speeds);
    const winner = isDecided ? lanes.find(isFastest) : null;
    for (const lane of lanes) lane.draw(baseline, Math.min(...speeds), winner);
    this.#markEarlier();
  }

  /** Once the form asks something else, the lanes and the charts say what they answered. */
  #markEarlier() {
    const hasRuns = Object.values(this.lanes).some((lane) => lane.run);
    const areLanesEarlier = hasRuns && !this.#asked.isOf(question());
    byId("earlier").hidden = !areLanesEarlier;
    byId("lanes").classList.toggle("earlier", areLanesEarlier);
    if (areLanesEarlier) show(byId("earlier-question"), described(this.#asked.question));
    const isChartEarlier = this.trial.question && !this.trial.isOf(question());
    show(byId("fixed-source"), `Fixed K, ${isChartEarlier ? "earlier" : "this"} prompt`);
  }
}
