// The arms as a map of length by threshold, and the events that move them.

import { NONE, byId, html, plural, show, times } from "./dom.js";

const MAX_NAMED_ARMS = 3;
/** The speed-up, and its inverse, at which a cell's colour is at its strongest. */
const FULL_COLOUR_RATIO = 2;
const ABOUT = { off: "No draft", adaptive: "Decides token by token" };

const EVENTS = {
  quarantine: ["Quarantined", listed],
  recovery: ["Recovered", listed],
  probe: ["Probed", listed],
  leader: ["New leader", listed],
  reset: ["Task changed", () => "quarantines lifted"],
  forget: ["Reset", () => "everything forgotten"],
  freeze: ["Frozen", () => "the leader is held"],
  unfreeze: ["Unfrozen", () => "exploring again"],
};

let cells = new Map();
let lastSeen = null;

export function drawArms(status, regimeName) {
  const { arms, leader } = status.regimes[regimeName];
  if (arms.map((arm) => arm.name).join() !== [...cells.keys()].join()) layOut(arms);
  for (const arm of arms) paint(cells.get(arm.name), arm, arm.name === leader);

  const events = status.events.filter((each) => (each.regime ?? regimeName) === regimeName);
  for (const event of events) if (event.number > (lastSeen ?? Infinity)) flash(event);
  lastSeen = status.events.at(-1)?.number ?? 0;
  const nothing = html("li", { class: "empty" }, "Quarantines, probes and resets appear here.");
  show(byId("events"), events.length ? events.reverse().map(entry) : nothing);
}

function layOut(arms) {
  cells = new Map(
    arms.map((arm) => [arm.name, html(arm.n_max ? "td" : "b", { "data-arm": arm.name })]),
  );
  const grid = arms.filter((arm) => arm.n_max);
  const distinct = (name) => [...new Set(grid.map((arm) => arm[name]))];
  const cell = (length, threshold) =>
    cells.get(grid.find((arm) => arm.n_max === length && arm.p_min === threshold).name);
  const header = (scope) => (value) => html("th", { scope }, String(value));
  const table = html(
    "table",
    {},
    html("caption", {}, "Draft length across, confidence threshold down"),
    html("tr", {}, html("th", {}), distinct("n_max").map(header("col"))),
    distinct("p_min").map((threshold) =>
      html(
        "tr",
        {},
        header("row")(threshold),
        distinct("n_max").map((each) => cell(each, threshold)),
      ),
    ),
  );
  const others = arms
    .filter((arm) => !arm.n_max)
    .reverse()
    .map(({ name }) =>
      html("li", {}, cells.get(name), html("span", {}, name), html("small", {}, ABOUT[name])),
    );
  byId("arms").replaceChildren(html("ul", {}, others), grid.length ? html("div", {}, table) : "");
}

function paint(cell, { name, speedup, pulls, is_quarantined }, isLeader) {
  const strength = Math.abs(Math.log(speedup ?? 1)) / Math.log(FULL_COLOUR_RATIO);
  const flags = { slower: speedup < 1, held: is_quarantined, leader: isLeader, played: pulls };
  cell.className = ["arm", ...Object.keys(flags).filter((flag) => flags[flag])].join(" ");
  cell.style.setProperty("--strength", Math.min(1, strength));
  show(cell, speedup?.toFixed(2) ?? NONE);
  const notes = [speedup ? times(speedup) : "not scored", plural(pulls, "pull")];
  notes.push(...(isLeader ? ["leader"] : []), ...(is_quarantined ? ["quarantined"] : []));
  cell.title = `${name}: ${notes.join(", ")}`;
}

function flash({ kind, arms }) {
  if (matchMedia("(prefers-reduced-motion: reduce)").matches) return;
  const isTotal = kind === "reset" || kind === "forget";
  const colour = `var(--${kind === "probe" || isTotal ? "amber" : kind === "quarantine" ? "red" : "green"})`;
  for (const name of isTotal ? cells.keys() : arms) {
    cells
      .get(name)
      ?.animate([{ backgroundColor: colour }, {}], { duration: 1600, easing: "ease-out" });
  }
}

function entry({ kind, arms, unix_seconds }) {
  const [title, detail] = EVENTS[kind];
  const time = new Date(unix_seconds * 1000).toLocaleTimeString([], { hourCycle: "h23" });
  return html(
    "li",
    { class: kind, title: arms.join(", ") },
    html("b", {}, title),
    html("time", {}, time),
    html("span", {}, detail(arms)),
  );
}

function listed(arms) {
  const more = arms.length - MAX_NAMED_ARMS;
  return arms.slice(0, MAX_NAMED_ARMS).join(", ") + (more > 0 ? ` and ${more} more` : "");
}
