// What each drafter has gained for the tuner, and at what cost.

import { NONE, byId, count, duration, html, percent, show } from "./dom.js";
import { DRAFTERS, toneOf } from "./drafters.js";

export function drawDrafters({ drafters, restored }) {
  show(byId("drafters"), drafters.map(row));
  show(byId("drafters-since"), restored ? "the restart" : "the start");
}

function row({ name, drafted_tokens, accepted_tokens, seconds, gain_share, saved_seconds }) {
  // A narrow card has no room for the headings, so each cell can show its own.
  const cell = (label, ...content) => html("td", { "data-label": label }, ...content);
  const sign = saved_seconds < 0 ? "−" : "+";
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
    cell(
      "Share of accepted tokens",
      html("span", { class: "meter", "--share": gain_share ?? 0 }),
      html("span", {}, percent(gain_share)),
    ),
    cell("Drafted", count(drafted_tokens)),
    cell("Accepted", percent(accepted_tokens / drafted_tokens)),
    cell("Own time", seconds ? duration(seconds) : NONE),
    cell("Time saved", saved_seconds ? sign + duration(Math.abs(saved_seconds)) : NONE),
  );
}
