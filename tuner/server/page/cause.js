// Says why a run was faster or slower than the baseline, from where its time went.

import { duration, percent } from "./dom.js";
import { isDrafter } from "./drafters.js";
import { sum } from "./theory.js";

export const PARTS = { draft: "Drafting", verify: "Verifying", rest: "The rest" };

/** Two runs of one setting differ by this much. */
const NOISE = 0.05;
/** Below this share of accepted tokens, the misses are the cause, whatever they cost. */
const POOR_ACCEPTANCE = 1 / 3;

/** What a sentence rests on. Times are milliseconds a pass. */
export function evidenceOf(run) {
  const passes = run.passes.length - 1;
  const drafters = run.passes.flatMap((pass) => pass.pieces.map((piece) => piece.drafter));
  const acceptedBy = new Map();
  for (const name of drafters.filter(isDrafter)) {
    acceptedBy.set(name, 1 + (acceptedBy.get(name) ?? 0));
  }
  const times = Object.entries(run.result.time_split_ms).map(([part, ms]) => [part, ms / passes]);
  return {
    ...Object.fromEntries(times),
    passes,
    tokensPerPass: run.tokensPerPass,
    proposed: sum(run.passes.map((pass) => pass.proposed)),
    accepted: sum(run.passes.map((pass) => pass.accepted)),
    mainDrafter: [...acceptedBy].sort((a, b) => b[1] - a[1])[0]?.[0],
  };
}

/** The measured speed-up is the tokens a pass over the cost of a pass, so one of them is why. */
export function cause(run, baseline) {
  const cost = passMs(run) / passMs(baseline);
  const speedup = run.tokensPerPass / cost;
  const trade =
    `a pass gave ${run.tokensPerPass.toFixed(2)} tokens ` +
    `and took ${cost.toFixed(2)} times as long as the baseline’s`;
  if (Math.abs(speedup - 1) < NOISE) {
    const why = run.proposed ? "drafting saved about what it cost" : "nothing was drafted";
    return `Level, because ${why}: ${trade}.`;
  }
  if (speedup < 1) return `Slower, because ${loss(run, baseline)}: ${trade}.`;
  // A pass with a draft is never the cheaper one by its own merit.
  if (1 / cost > run.tokensPerPass || !run.mainDrafter) {
    return `Faster, mostly because the machine’s own speed varied: ${trade}.`;
  }
  return `Faster, because drafts were accepted, most from “${run.mainDrafter}”: ${trade}.`;
}

/** Names the part in which a run lost the most to the winner. */
export function behind(run, winner, name) {
  const lost = (part) => run.tokenSeconds(part) - winner.tokenSeconds(part);
  const [part] = Object.keys(PARTS).sort((a, b) => lost(b) - lost(a));
  const [own, theirs] = [run, winner].map((each) => duration(each.tokenSeconds(part)));
  return `It trails “${name}” most in ${PARTS[part].toLowerCase()}: ${own} against ${theirs}.`;
}

function loss(run, baseline) {
  const share = run.accepted / run.proposed;
  const [drafting, verifying] = run.proposed
    ? ["drafting took too long", "verifying a draft is costly on this machine"]
    : ["the drafters took time but nothing was drafted", "the machine’s own speed varied"];
  const isPoor = share < POOR_ACCEPTANCE;
  const misses = `only ${percent(share)} of the draft tokens were accepted`;
  const reading = duration((run.draft_prefill * run.passes) / 1000);
  const added = [
    [run.draft_prefill, `the drafter first spent ${reading} on reading the prompt`],
    [run.draft - run.draft_prefill, isPoor ? misses : drafting],
    [run.verify - baseline.verify, isPoor ? misses : verifying],
    [run.rest - baseline.rest, "of the work between passes, such as sampling and tuning"],
  ];
  return added.sort((a, b) => b[0] - a[0])[0][1];
}

const passMs = ({ draft, verify, rest }) => draft + verify + rest;
