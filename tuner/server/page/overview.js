// The models, the headline figures and the drafters.

import { NONE, byId, count, duration, html, percent, plural, rate, show, times } from "./dom.js";
import { DRAFTERS, toneOf } from "./drafters.js";

export function drawOverview(status, regimeName) {
  document.body.classList.toggle("no-draft", !status.draft);
  show(byId("models"), model("Target", status.target), model("Draft", status.draft));
  show(byId("figures"), figures(status, regimeName));
  show(byId("drafters"), status.drafters.map(drafterRow));
  const key = (tone, words) => html("li", {}, html("i", { class: `swatch ${tone}` }), words);
  show(
    byId("marks"),
    html("li", {}, "Accepted from"),
    // No grammar applies to a run from this page.
    status.drafters
      .filter(({ name }) => name !== "grammar")
      .map(({ name }) => key(toneOf(name), name)),
    html("li", { class: "gap" }, "A column for each pass"),
    key("target", "target’s token"),
    key("rejected", "rejected"),
  );
}

const model = (role, loaded) =>
  html(
    "div",
    {},
    html("dt", {}, role),
    html("dd", {}, loaded?.name.replace(/\.gguf$/, "") ?? "none"),
    loaded && html("dd", { class: "device" }, loaded.device),
  );

function figures({ speed, recent_speed, regimes, load }, regimeName) {
  const { leader, arms } = regimes[regimeName];
  const held = arms.filter((arm) => arm.is_quarantined).length;
  const figure = (name, value, note, tone = "") =>
    html(
      "div",
      {},
      html("dt", {}, name),
      html("dd", { class: `value ${tone}` }, value),
      html("dd", {}, note),
    );
  const lately = recent_speed ? `${times(recent_speed.speedup)} lately` : "over no draft";
  return [
    figure("Speed-up", times(speed?.speedup), lately, speed?.speedup > 1 ? "faster" : ""),
    figure("Speed", rate((recent_speed ?? speed)?.tokens_per_second), "tokens a second"),
    figure("Leading arm", leader, `${held} of ${arms.length} quarantined`),
    figure("Load", `${load.running} / ${load.slots}`, `${plural(load.waiting, "request")} waiting`),
  ];
}

function drafterRow({ name, drafted_tokens, accepted_tokens, seconds }) {
  const share = accepted_tokens / drafted_tokens;
  return html(
    "tr",
    { class: drafted_tokens ? toneOf(name) : `${toneOf(name)} idle` },
    html(
      "th",
      { scope: "row" },
      html("i", { class: "swatch" }),
      name,
      DRAFTERS.has(name) && html("small", {}, DRAFTERS.get(name)),
    ),
    html("td", {}, count(drafted_tokens)),
    html(
      "td",
      {},
      html("span", { class: "meter", "--share": share || 0 }),
      html("span", {}, percent(share)),
    ),
    html("td", {}, seconds ? duration(seconds) : NONE),
    html("td", {}, duration(seconds / accepted_tokens)),
  );
}
