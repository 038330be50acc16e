// What has happened to the arms, newest first.

import { flash } from "./arms.js";
import { byId, html, plural, show } from "./dom.js";
import { EVENT_MEANINGS, definition } from "./meanings.js";

const MAX_NAMED_ARMS = 3;

/** A title, the words below it, and the colour in which its arms flash. */
const EVENTS = {
  quarantine: ["Quarantined", listed, "red"],
  recovery: ["Recovered", listed, "green"],
  probe: ["Probed", listed, "amber"],
  leader: ["New leader", listed, "green"],
  reset: ["Task changed", () => "quarantines lifted", "amber"],
  forget: ["Reset", () => "everything forgotten", "amber"],
  freeze: ["Frozen", () => "the leader is held"],
  unfreeze: ["Unfrozen", () => "exploring again"],
};

let lastSeen = null;

export function explainEvents() {
  const entries = [...EVENT_MEANINGS].map(([kind, meaning]) => {
    const [title] = EVENTS[kind];
    return definition(title, meaning);
  });
  show(byId("event-meanings"), entries);
}

export function drawEvents(status, regime, load) {
  const events = status.events.filter(
    (each) => (each.regime ?? regime) === regime && (each.load ?? load) === load,
  );
  const newestOfKind = new Map(events.map(({ kind, number }) => [kind, number]));
  const entries = events.map(({ number, kind, arms, unix_seconds }) => {
    const [title, detail, colour] = EVENTS[kind] ?? [kind, listed];
    if (colour && number > (lastSeen ?? Infinity)) flash(arms.length ? arms : null, colour);
    const item = entry(kind in EVENTS ? kind : "ink", title, unix_seconds, detail(arms));
    const meaning = number === newestOfKind.get(kind) && EVENT_MEANINGS.get(kind);
    if (meaning) item.append(html("span", { class: "meaning" }, meaning));
    return item;
  });
  lastSeen = status.events.at(-1)?.number ?? 0;
  if (status.restored) {
    const words = `what was learned from ${plural(status.restored.tokens, "token")}`;
    entries.unshift(entry("recovery", "Restored", status.started_unix_seconds, words));
  }
  const nothing = html("li", { class: "empty" }, "Quarantines, probes and resets appear here.");
  show(byId("events"), entries.length ? entries.reverse() : nothing);
}

function entry(tone, title, unixSeconds, words) {
  const time = new Date(unixSeconds * 1000).toLocaleTimeString([], { hourCycle: "h23" });
  const parts = [html("b", {}, title), html("time", {}, time), html("span", {}, words)];
  return html("li", { class: tone }, parts);
}

function listed(arms) {
  const more = arms.length - MAX_NAMED_ARMS;
  return arms.slice(0, MAX_NAMED_ARMS).join(", ") + (more > 0 ? ` and ${more} more` : "");
}
