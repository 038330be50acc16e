// One way of answering: its text as it streams, a column for each round, and its figures.

import { generate } from "./api.js";
import { NONE, count, html, percent, plural, rate, show, times } from "./dom.js";
import { toneOf } from "./drafters.js";
import { range, sum } from "./theory.js";

const FULL_COLUMN_TOKENS = 12;
const FOLLOW_PIXELS = 48;
/** The browser may share its cores with the models, so it draws at one pace whatever theirs. */
const DRAW_MS = 125;

export class Lane {
  /** The result of the latest run, if it finished, with its `tokensPerSecond`. */
  result = null;
  #liveSpeed = NaN;

  constructor(mode, title, about, onRun) {
    this.mode = mode;
    this.heading = html("h3", {}, title);
    this.button = html("button", { class: "small", "aria-label": `Run ${title}` }, "Run");
    this.button.addEventListener("click", onRun);
    this.speed = html("p", { class: "speed" });
    this.meter = html("div", { class: "meter" });
    const region = { role: "region", "aria-label": `${title}: answer`, tabindex: 0 };
    this.text = html("div", { class: "answer", dir: "auto", "data-about": about, ...region });
    this.columns = html("div", { class: "columns", "aria-hidden": true });
    this.facts = html("p", { class: "facts" });
    this.element = html(
      "article",
      { id: mode, class: `lane ${mode}${mode === "speculative" ? " needs-draft" : ""}` },
      html("header", {}, this.heading, this.button),
      [this.speed, this.meter, this.text, this.columns, this.facts],
    );
  }

  get tokensPerSecond() {
    return this.result?.tokensPerSecond ?? this.#liveSpeed;
  }

  clear() {
    this.result = null;
    this.#liveSpeed = NaN;
    for (const part of [this.text, this.columns, this.facts]) part.replaceChildren();
  }

  /** Streams one answer. A failure is shown in the lane, and leaves `result` null. */
  async run(body, signal, onProgress) {
    this.clear();
    this.element.setAttribute("aria-busy", true);
    show(this.facts, "Prefill…");
    const [undrawn, live] = [[], { tokens: 0, passes: 0 }];
    const draw = () => {
      if (!undrawn.length) return;
      this.#draw(undrawn.splice(0), live);
      onProgress();
    };
    const timer = setInterval(draw, DRAW_MS);
    let fault = null;
    try {
      for await (const event of generate({ ...body, mode: this.mode }, signal)) undrawn.push(event);
    } catch (error) {
      fault = html("span", { class: "fault", role: "alert" }, error.message);
    }
    clearInterval(timer);
    draw();
    if (fault) show(this.facts, signal.aborted ? "Stopped." : fault);
    this.element.removeAttribute("aria-busy");
  }

  /** Redraws the figures that depend on the other lanes. */
  compare(baseline, fastest) {
    const speedup = this.tokensPerSecond / baseline.tokensPerSecond;
    const isCompared = this !== baseline && Number.isFinite(speedup);
    show(
      this.speed,
      html("b", {}, rate(this.tokensPerSecond)),
      " tokens/s",
      isCompared && html("span", { class: `badge${speedup < 1 ? " slower" : ""}` }, times(speedup)),
    );
    this.meter.style.setProperty("--share", this.tokensPerSecond / fastest || 0);
    if (this.result) show(this.facts, this.#facts(this !== baseline && baseline.result));
  }

  #draw(events, live) {
    const { text } = this;
    const isFollowing = text.scrollHeight - text.scrollTop - text.clientHeight < FOLLOW_PIXELS;
    for (const event of events) {
      if (event.type === "tokens") this.#addTokens(event, live);
      if (event.type === "round") this.#addRejected(event.proposed - event.accepted);
      if (event.type === "done") this.result = { ...event, tokensPerSecond: this.#liveSpeed };
    }
    if (isFollowing) text.scrollTop = text.scrollHeight;
  }

  #addTokens({ count: tokens, pieces, rejected, decode_time_ms }, live) {
    const dropped = rejected && html("del", {}, rejected.replaceAll("\n", "↵"));
    for (const { text, drafter } of pieces) {
      const marked = { class: toneOf(drafter), title: `Drafted by ${drafter}` };
      this.text.append(...(drafter ? [html("mark", marked, text)] : [dropped, text]));
    }
    const blocks = pieces.map(({ drafter }) =>
      html("i", { class: drafter ? toneOf(drafter) : "target" }),
    );
    this.columns.append(html("span", {}, blocks.slice(0, FULL_COLUMN_TOKENS)));
    live.tokens += tokens;
    live.passes += 1;
    // The first token comes with the prompt, so speed is counted from there.
    this.#liveSpeed = (1000 * (live.tokens - 1)) / decode_time_ms;
    show(this.facts, progress(live.tokens, live.passes));
  }

  #addRejected(rejected) {
    const column = this.columns.lastElementChild;
    const shown = Math.min(rejected, FULL_COLUMN_TOKENS - column.children.length);
    column.append(...range(shown).map(() => html("i", { class: "rejected" })));
  }

  #facts(baseline) {
    const { rounds, text, tokens_generated, target_calls, predicted_speedup } = this.result;
    const [accepted, proposed] = ["accepted", "proposed"].map((name) =>
      sum(rounds.map((r) => r[name])),
    );
    const tally = `${count(accepted)} of ${plural(proposed, "draft token")} accepted`;
    const formula = `From this share, the classic formula predicts ${times(predicted_speedup)}`;
    const tie = "llama.cpp’s logits vary slightly with a batch’s width, which can tip a near tie.";
    return [
      html("span", {}, progress(tokens_generated, target_calls)),
      baseline?.text === text && html("span", { class: "same" }, "✓ same text"),
      baseline && baseline.text !== text && html("span", { title: tie }, "differs from baseline"),
      rounds.length > 0 &&
        html(
          "span",
          { class: "wide", ...(predicted_speedup && { title: formula }) },
          `${tally} (${proposed ? percent(accepted / proposed) : NONE})`,
        ),
    ];
  }
}

const progress = (tokens, passes) =>
  `${plural(tokens, "token")} in ${plural(passes, "pass", "passes")}`;
