// How good the learned head is, or what one would gain.

import { byId, html, percent, plural, show, times } from "./dom.js";
import { empty, plot } from "./plot.js";

export function drawHeadAdvice(advice) {
  byId("advice").hidden = !advice;
  if (!advice) return;
  show(byId("advice-gain"), times(advice.gain));
  show(byId("advice-command"), advice.command);
  byId("advice-folder").hidden = !advice.needs_state_dir;
}

export function drawHead(head) {
  byId("head").hidden = !head;
  if (!head) return;
  const taught = html("p", {}, `Taught on ${plural(head.taught_tokens, "token")}.`);
  const command = html("code", {}, "spectune head train");
  show(byId("head-progress"), taught, html("p", {}, ["Run ", command, " again to improve it."]));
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
