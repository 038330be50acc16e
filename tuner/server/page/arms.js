// The arms, as a map of length by threshold for each drafter that runs a model.

import { NONE, byId, html, plural, show, times } from "./dom.js";
import { ARM_MEANINGS, definition } from "./meanings.js";
import { showWithReadout } from "./readout.js";

/** The score, and its inverse, at which a cell's colour is at its strongest. */
const FULL_COLOUR_RATIO = 2;
const ABOUT = {
  off: "No draft",
  adaptive: "Decides token by token",
  lookahead: "Lookahead decoding",
};

export function drawArms({ arms, leader }) {
  const cell = (arm) => painted(arm, arm.name === leader);
  const gridded = arms.filter((arm) => arm.n_max);
  const drafters = distinct(gridded, "drafter");
  const grids = drafters.map((name) => {
    const own = gridded.filter((arm) => arm.drafter === name);
    return grid(own, cell, drafters.length > 1 ? `${name}: draft` : "Draft");
  });
  const others = arms
    .filter((arm) => !arm.n_max)
    .reverse()
    .map((arm) =>
      html("li", {}, cell(arm), html("span", {}, arm.name), html("small", {}, ABOUT[arm.name])),
    );
  const picture = [html("ul", {}, others), grids.length > 0 && html("div", {}, grids)];
  showWithReadout(byId("arms"), "Arms", picture);
  explainKinds(arms);
}

function explainKinds(arms) {
  const kinds = new Set(arms.map((arm) => (arm.n_max ? "grid" : arm.name)));
  const entries = [...ARM_MEANINGS]
    .filter(([kind]) => kinds.has(kind))
    .map(([kind, meaning]) => definition(kind === "grid" ? "nN-pP, the grid" : kind, meaning));
  show(byId("arm-meanings"), entries);
}

/** `names` is null for all of them. */
export function flash(names, colour) {
  if (matchMedia("(prefers-reduced-motion: reduce)").matches) return;
  for (const cell of byId("arms").querySelectorAll(".arm")) {
    if (names && !names.includes(cell.dataset.arm)) continue;
    cell.animate([{ backgroundColor: `var(--${colour})` }, {}], { duration: 1000 });
  }
}

const distinct = (arms, field) => [...new Set(arms.map((arm) => arm[field]))];

function grid(arms, cell, lead) {
  const header = (scope) => (value) => html("th", { scope }, String(value));
  const row = (threshold) =>
    html("tr", {}, header("row")(threshold), arms.filter((a) => a.p_min === threshold).map(cell));
  return html(
    "table",
    {},
    html("caption", {}, `${lead} length across, confidence threshold down`),
    html("tr", {}, html("th", {}), distinct(arms, "n_max").map(header("col"))),
    distinct(arms, "p_min").map(row),
  );
}

function painted({ name, n_max, speedup, pulls, is_quarantined }, isLeader) {
  const strength = Math.abs(Math.log(speedup ?? 1)) / Math.log(FULL_COLOUR_RATIO);
  const flags = { slower: speedup < 1, held: is_quarantined, leader: isLeader, played: pulls };
  const notes = [
    speedup ? `score ${times(speedup)}` : "not scored",
    `played ${plural(pulls, "step")}`,
    isLeader && "leader",
    is_quarantined && "quarantined",
  ];
  const attributes = {
    class: ["arm", ...Object.keys(flags).filter((flag) => flags[flag])].join(" "),
    "data-arm": name,
    "data-value": `${name}: ${notes.filter(Boolean).join(", ")}`,
    "--strength": Math.min(1, strength),
  };
  return html(n_max ? "td" : "b", attributes, speedup?.toFixed(2) ?? NONE);
}
