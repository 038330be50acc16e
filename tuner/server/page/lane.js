// One way of answering: its speed and the reason for it, its text, and a column for each pass.

import { PARTS, behind, cause, evidenceOf } from "./cause.js";
import { count, duration, html, onPress, percent, plural, rate, show, times } from "./dom.js";
import { isDrafter, toneOf } from "./drafters.js";
import { DISTURBED } from "./run.js";
import { range } from "./theory.js";

const FULL_COLUMN_TOKENS = 12;
const FOLLOW_PIXELS = 48;

export class Lane {
  run = null;
  #drawnPasses = 0;

  constructor(mode, title, about, onRun) {
    Object.assign(this, { mode, title });
    this.heading = html("h3", {}, title);
    this.button = html("button", { class: "small", "aria-label": `Run ${title}` }, "Run");
    onPress(this.button, onRun);
    this.fastest = html("span", { class: "fastest", hidden: "" }, "Fastest");
    this.speed = html("p", { class: "speed" });
    this.split = html("div", { class: "split" });
    this.cause = html("p", { class: "cause" });
    const region = { role: "region", "aria-label": `${title}: answer`, tabindex: 0 };
    this.text = html("div", { class: "answer", dir: "auto", "data-about": about, ...region });
    this.columns = html("div", { class: "columns", "aria-hidden": true });
    this.facts = html("p", { class: "facts" });
    this.element = html(
      "article",
      { id: mode, class: `lane ${mode}${mode === "speculative" ? " needs-draft" : ""}` },
      html("header", {}, this.heading, this.fastest, this.button),
      [this.speed, this.split, this.cause, this.text, this.columns, this.facts],
    );
  }

  /** Takes a run in any state, or null. `draw` shows it. */
  hold(run) {
    this.run = run;
    this.#drawnPasses = 0;
    for (const part of [this.text, this.columns]) part.replaceChildren();
    show(this.heading, run?.mode === "speculative" ? `${this.title} = ${run.K}` : this.title);
  }

  /**
   * `shownBaseline` is the run in the baseline's lane. `slowest` is the least speed of any lane,
   * which scales every bar. `winner` is a lane.
   */
  draw(shownBaseline, slowest, winner) {
    const { run } = this;
    const baseline = run?.baseline;
    const isTimed = run?.isDone && run.passes.length > 1;
    const speedup = run?.speedup;
    if (run?.state === "running") this.element.setAttribute("aria-busy", true);
    else this.element.removeAttribute("aria-busy");
    this.#drawPasses();
    this.fastest.hidden = winner !== this;
    show(
      this.speed,
      html("b", {}, rate(isTimed || run?.state === "running" ? run.tokensPerSecond : NaN)),
      " tokens/s",
      Number.isFinite(speedup) && badge(speedup),
    );
    show(this.split, isTimed && split(run, slowest));
    // The cause already holds each lane against the baseline.
    const rival = isTimed && baseline && ![run, baseline].includes(winner?.run) && winner;
    const gap = rival && behind(run, rival.run, rival.heading.textContent);
    const earlier = Number.isFinite(speedup) && baseline !== shownBaseline && against(baseline);
    const notes = [earlier, gap].filter(Boolean).map((note) => html("small", {}, note));
    show(this.cause, run?.isAnswered && this.#cause(baseline), notes);
    show(this.facts, run && facts(run, baseline));
  }

  #cause(baseline) {
    if (this.run.state === "disturbed") {
      return html("span", { class: "fault", role: "alert" }, DISTURBED);
    }
    if (this.run.passes.length < 2) return "The answer is too short to time.";
    if (this.mode === "baseline") return "The yardstick: with no draft, a pass gives one token.";
    if (!(baseline?.passes.length > 1)) return "Run the baseline to see what this gained, and why.";
    return cause(evidenceOf(this.run), evidenceOf(baseline));
  }

  #drawPasses() {
    const { text } = this;
    const fresh = this.run?.passes.slice(this.#drawnPasses) ?? [];
    if (!fresh.length) return;
    const isFollowing = text.scrollHeight - text.scrollTop - text.clientHeight < FOLLOW_PIXELS;
    for (const pass of fresh) {
      text.append(...marked(pass));
      this.columns.append(column(pass));
    }
    this.#drawnPasses += fresh.length;
    if (isFollowing) text.scrollTop = text.scrollHeight;
  }
}

const against = (baseline) =>
  `Measured against an earlier baseline, of ${rate(baseline.tokensPerSecond)} tokens/s.`;

const badge = (speedup) =>
  html(
    "span",
    { class: `badge${speedup < 1 ? " slower" : ""}` },
    html("small", {}, "Measured speed-up"),
    html("b", {}, times(speedup)),
  );

function split(run, slowest) {
  const parts = Object.keys(PARTS);
  const gain = run.tokensPerPass.toFixed(2);
  const block = (part) => html("i", { class: part, "--share": run.tokenSeconds(part) * slowest });
  const figure = (part) =>
    html(
      "div",
      { "data-part": part },
      html("dt", {}, html("i", { class: `swatch ${part}` }), PARTS[part]),
      html("dd", {}, run.tokenSeconds(part) ? duration(run.tokenSeconds(part)) : "none"),
    );
  return [
    html(
      "p",
      {},
      html("span", {}, html("b", {}, duration(1 / run.tokensPerSecond)), " a token"),
      html("span", { class: "gain" }, html("b", {}, gain), " tokens a pass"),
    ),
    html("div", { class: "stack", "aria-hidden": true }, parts.map(block)),
    html("dl", {}, parts.map(figure)),
  ];
}

function marked({ pieces, rejected }) {
  const dropped = rejected && html("del", {}, rejected.replaceAll("\n", "↵"));
  return pieces.flatMap(({ text, drafter }) =>
    isDrafter(drafter)
      ? [html("mark", { class: toneOf(drafter), title: `Drafted by ${drafter}` }, text)]
      : [drafter ? "" : dropped, text],
  );
}

function column({ pieces, proposed, accepted }) {
  const tones = pieces.map(({ drafter }) => (isDrafter(drafter) ? toneOf(drafter) : "target"));
  tones.push(...range(proposed - accepted).map(() => "rejected"));
  const blocks = tones.slice(0, FULL_COLUMN_TOKENS).map((tone) => html("i", { class: tone }));
  return html("span", {}, blocks);
}

function facts(run, baseline) {
  if (run.state === "stopped") return "Stopped.";
  if (run.state === "failed") return html("span", { class: "fault", role: "alert" }, run.fault);
  if (!run.passes.length) return "Reading the prompt…";
  const passes = plural(run.passes.length, "pass", "passes");
  const progress = `${plural(run.tokens, "token")} in ${passes}`;
  if (!run.isDone) return progress;
  const { accepted, proposed } = evidenceOf(run);
  const tally = `${count(accepted)} of ${plural(proposed, "draft token")} accepted`;
  const isSame = baseline?.result.text === run.result.text;
  const tie = "Its text differs from the baseline’s: a batch’s width can tip a near tie.";
  return [
    html("span", {}, progress),
    isSame && html("span", { class: "same" }, "✓ same text"),
    proposed > 0 && html("span", { class: "wide" }, `${tally} (${percent(accepted / proposed)})`),
    baseline && !isSame && html("span", { class: "wide" }, tie),
  ];
}
