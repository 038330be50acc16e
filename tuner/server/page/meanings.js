// One sentence for each kind of arm and of event.

import { html } from "./dom.js";

/** An arm of a grid is of the kind "grid". Any other is named after its kind. */
export const ARM_MEANINGS = new Map([
  ["off", "Drafts nothing, so each pass of the target gives one token."],
  [
    "adaptive",
    "Takes the likeliest tokens of every drafter, as many as are worth verifying in that step.",
  ],
  [
    "grid",
    "Drafts up to N tokens with the draft model or a head, while its confidence is at least P.",
  ],
  ["lookahead", "Has the target guess ahead in extra rows, and drafts the phrases found there."],
]);

export const EVENT_MEANINGS = new Map([
  ["leader", "Another arm has done best on recent text, so it now plays most of the steps."],
  ["quarantine", "An arm is clearly slower than the leader, so the tuner stops exploring it."],
  ["probe", "A quarantined arm got one turn, to see whether it has become worth playing."],
  ["recovery", "A quarantined arm scores close to the leader again, so it may be explored."],
  [
    "reset",
    "The speed-up moved far and stayed there, so the tuner takes the text for a new kind " +
      "and judges every arm afresh.",
  ],
  ["forget", "Someone reset the tuner, so it learns its costs and scores from a cold start."],
  ["freeze", "Someone froze the tuner, so it keeps to its leader and tries no other arm."],
  ["unfreeze", "Someone unfroze the tuner, so it tries other arms and may change its leader."],
]);

/** An entry of a description list. */
export const definition = (term, meaning) =>
  html("div", {}, html("dt", {}, term), html("dd", {}, meaning));
