// The models, the kernels and the headline figures.

import { byId, html, plural, rate, show, times } from "./dom.js";
import { toneOf } from "./drafters.js";
import { drawPrefills } from "./prefills.js";

export function drawOverview(status, regimeName) {
  const { target, draft, kernels, drafters } = status;
  document.body.classList.toggle("no-draft", !draft);
  show(
    byId("models"),
    part("Target", modelName(target), target.device),
    part("Draft", modelName(draft), draft?.device),
    part("Kernels", KERNELS[kernels.name], kernels.instructions ?? kernels.reason),
  );
  show(byId("figures"), figures(status, regimeName));
  drawPrefills(status.load);
  const key = (tone, words) => html("li", {}, html("i", { class: `swatch ${tone}` }), words);
  show(
    byId("marks"),
    html("li", {}, "Accepted from"),
    // No grammar applies to a run from this page.
    drafters.filter(({ name }) => name !== "grammar").map(({ name }) => key(toneOf(name), name)),
    html("li", { class: "gap" }, "A column for each pass"),
    key("target", "target’s token"),
    key("rejected", "rejected"),
  );
}

const KERNELS = { own: "spectune’s own", stock: "llama.cpp’s stock" };

const modelName = (model) => model?.name.replace(/\.gguf$/, "") ?? "none";

const part = (role, name, detail) =>
  html(
    "div",
    { "data-role": role },
    html("dt", {}, role),
    html("dd", {}, name),
    detail && html("dd", { class: "device" }, detail),
  );

function figures({ speed, regimes, load }, regimeName) {
  const served = plural(regimes.greedy.tokens + regimes.sampled.tokens, "token");
  const figure = (name, value, note, tone = "") =>
    html(
      "div",
      {},
      html("dt", {}, name),
      html("dd", { class: `value ${tone}` }, value),
      html("dd", {}, note),
    );
  const scope = speed ? `over no draft, on all ${served} so far` : "nothing is tuned yet";
  return [
    figure("Estimated speed-up", times(speed?.speedup), scope, speed?.speedup > 1 ? "faster" : ""),
    figure("Speed", rate(speed?.tokens_per_second), "tokens a second, on the same traffic"),
    figure("Leading arm", regimes[regimeName].leader, `for one ${regimeName} request`),
    figure("Load", `${load.running} / ${load.slots}`, `${plural(load.waiting, "request")} waiting`),
  ];
}
