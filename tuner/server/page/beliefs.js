// Picks the bandit to show, by kind of request and by load.

import { drawArms } from "./arms.js";
import { byId, choose, chosen, html, show } from "./dom.js";
import { drawEvents } from "./events.js";
import { sum } from "./theory.js";

let offeredLoads = "";

/** Turns to the kind that has had more traffic since the start, or failing that, ever. */
export function followTraffic({ regimes: { greedy, sampled } }) {
  const pulls = ({ arms }) => sum(arms.map((arm) => arm.pulls));
  const lead = pulls(sampled) - pulls(greedy) || sampled.tokens - greedy.tokens;
  choose("regime", lead > 0 ? "sampled" : "greedy");
}

export function drawBeliefs(status) {
  const name = chosen("regime");
  const regime = status.regimes[name];
  offerLoads(["1", ...Object.keys(regime.loads)]);
  const load = Number(chosen("load"));
  const kind = name === "greedy" ? "at temperature 0" : "above temperature 0";
  byId("no-traffic").hidden = regime.steps > 0;
  show(byId("no-traffic"), `No ${name} request (${kind}) has been tuned yet.`);
  drawArms(regime.loads[load] ?? regime);
  drawEvents(status, name, load);
}

function offerLoads(loads) {
  if (loads.join() === offeredLoads) return;
  const before = offeredLoads && chosen("load");
  offeredLoads = loads.join();
  const option = (value) =>
    html(
      "label",
      {},
      html("input", { type: "radio", name: "load", value }),
      html("span", {}, value === "1" ? "1 request" : `Up to ${value}`),
    );
  byId("load").replaceChildren(html("legend", {}, "Requests at once"), ...loads.map(option));
  byId("load").hidden = loads.length < 2;
  choose("load", loads.includes(before) ? before : "1");
}
