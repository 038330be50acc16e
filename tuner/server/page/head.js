// How good the learned head is, and how its learning goes.

import { byId, count, html, percent, plural, show } from "./dom.js";
import { empty, plot } from "./plot.js";

export function drawHead(head) {
  byId("head").hidden = !head;
  if (!head) return;
  const taught = html("p", {}, `Taught on ${plural(head.taught_tokens, "token")}.`);
  show(byId("head-progress"), taught, head.is_learning ? learning(head) : resting());
  const points = head.acceptance.map((y, at) => {
    return { x: at + 1, y, tip: `${percent(y)} accepted` };
  });
  if (!points.length) return empty(byId("head-positions"), "It has not been tested.");
  plot(byId("head-positions"), {
    name: "The head’s acceptance",
    first: 1,
    last: points.length,
    top: 1,
    xTitle: "position in the draft",
    xName: (x) => `Position ${x}`,
    yLabel: percent,
    series: [{ shape: "bars", tone: "learned", name: "accepted on held-out text", points }],
  });
}

function learning({ waiting_tokens, round_tokens, rounds, improvements }) {
  const next =
    waiting_tokens < round_tokens
      ? `${count(waiting_tokens)} of ${plural(round_tokens, "token")} gathered for the next round.`
      : `${plural(waiting_tokens, "token")} gathered. A round runs while no request does.`;
  const past = rounds
    ? `${count(improvements)} of ${plural(rounds, "round")} improved it since the start.`
    : "No round has run yet.";
  const bar = { value: waiting_tokens, max: round_tokens, "aria-label": "Towards the next round" };
  return [
    html("p", {}, `It goes on learning from this daemon’s answers. ${past}`),
    html("progress", bar),
    html("p", {}, next),
  ];
}

const resting = () =>
  html(
    "p",
    {},
    ["It is not learning now. Serve with ", html("code", {}, "--learn"), " or run "],
    [html("code", {}, "spectune head train"), " again to improve it."],
  );
