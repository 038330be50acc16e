// The four charts: what happened, beside what theory and the cost curve expect.

import { byId, count, duration, percent, plural, quoted, show, times } from "./dom.js";
import { empty, plot } from "./plot.js";
import * as theory from "./theory.js";

const MAX_LENGTH = 16;
const THIN_DRAFTS = 8;
/** A level line overhangs the first and last bars by this much of a band. */
const OVERHANG = 0.45;

export function drawCharts(status, trial, source) {
  const isFixed = source === "fixed" && status.draft;
  const positions = isFixed ? trial.positions : status.positions;
  if (positions[0]?.reached) {
    drawPositions(positions, isFixed ? "speculative" : "auto");
    drawLengths(positions, isFixed ? "speculative" : "auto");
  } else {
    const tuner = status.restored
      ? "These counts begin anew at a restart. What the tuner learned is kept."
      : "The tuner has drafted nothing yet.";
    const words = isFixed ? "Run a fixed K to see this." : tuner;
    for (const id of ["positions", "lengths"]) empty(byId(id), words);
  }
  drawSpeedups(trial, status.costs);
  drawCosts(status.costs);
}

function drawPositions(positions, tone) {
  const alpha = theory.acceptance(positions);
  const last = Math.min(positions.length, MAX_LENGTH);
  const points = positions.slice(0, last).flatMap(({ reached, accepted }, at) => {
    const tip = `${count(accepted)} of ${count(reached)} accepted (${percent(accepted / reached)})`;
    return reached ? [{ x: at + 1, y: accepted / reached, tip, faint: reached < THIN_DRAFTS }] : [];
  });
  const name = points.some((each) => each.faint)
    ? `accepted (pale: under ${THIN_DRAFTS} drafts)`
    : "accepted";
  const whose = tone === "auto" ? "the tuner’s drafts" : "the fixed K";
  plot(byId("positions"), {
    name: "Acceptance by position",
    first: 1,
    last,
    top: 1,
    xTitle: "position in the draft",
    xName: (x) => `Position ${x}`,
    yLabel: percent,
    series: [
      { shape: "bars", tone, name, points },
      {
        shape: "dashes",
        tone: "ink",
        name: `α = ${alpha.toFixed(2)} for ${whose}`,
        points: level(alpha, 1, last),
      },
    ],
  });
}

function drawLengths(allPositions, tone) {
  const positions = allPositions.slice(0, MAX_LENGTH);
  const alpha = theory.acceptance(allPositions);
  const last = positions.length;
  const more = (length) => (length === last && allPositions.length > last ? " or more" : "");
  const pointsOf = (shares, who) => shares.map((y, x) => ({ x, y, tip: `${percent(y)} ${who}` }));
  const points = pointsOf(theory.lengthShares(positions), "of drafts");
  const expected = pointsOf(theory.geometricShares(positions, alpha), "expected from α");
  plot(byId("lengths"), {
    name: "Accepted length",
    first: 0,
    last,
    xTitle: `draft tokens accepted${more(last) && `, up to ${last} or more`}`,
    xName: (x) => `${x}${more(x)} accepted`,
    yLabel: percent,
    series: [
      { shape: "bars", tone, name: plural(positions[0].reached, "draft"), points },
      { shape: "beads", tone: "ink", name: "expected from α", points: expected },
    ],
  });
}

function drawSpeedups(trial, costs) {
  const { alpha, question } = trial;
  if (Number.isNaN(alpha)) {
    show(byId("speedups-about"), "On one prompt, over the baseline.");
    return empty(byId("speedups"), "Compare to measure one K, or sweep to measure seven.");
  }
  const about = `On ${quoted(question.prompt)}, where α = ${alpha.toFixed(2)}.`;
  show(byId("speedups-about"), about);
  const named = (name, pairs) => ({
    name,
    points: pairs
      .filter(([, y]) => Number.isFinite(y))
      .map(([x, y]) => ({ x, y, tip: `${name} ${times(y)}` })),
  });
  const lengths = costs?.draft ? theory.range(MAX_LENGTH + 1) : [];
  const curve = (speedup) => lengths.map((k) => [k, speedup(alpha, k, costs)]);
  const measured = [...trial.byLength].map(([k, run]) => [k, run.speedup]);
  const tuner = trial.auto?.speedup;
  plot(byId("speedups"), {
    name: "Speed-up against K",
    first: 0,
    last: MAX_LENGTH,
    xTitle: "draft length K",
    xName: (x) => `K = ${x}`,
    yLabel: (ratio) => `${ratio}×`,
    series: [
      { shape: "line", tone: "baseline", points: level(1, 0, MAX_LENGTH) },
      {
        shape: "dashes",
        tone: "ink",
        ...named("classic prediction", curve(theory.classicSpeedup)),
      },
      {
        shape: "line",
        tone: "speculative",
        ...named("cost-curve prediction", curve(theory.machineSpeedup)),
      },
      {
        shape: "line",
        tone: "auto",
        name: `tuner’s measured speed-up ${times(tuner)}`,
        points: tuner ? level(tuner, 0, MAX_LENGTH) : [],
      },
      { shape: "dots", tone: "speculative", ...named("measured speed-up", measured) },
    ],
  });
}

function drawCosts(costs) {
  if (!costs) return empty(byId("costs"), "The target has not been timed yet.");
  const points = costs.verify.slice(0, MAX_LENGTH + 1).map((y, x) => {
    const tip = `${duration(y * costs.pass_seconds)}, or ${y.toFixed(2)} plain passes`;
    return { x, y, tip };
  });
  const name = `in plain passes of ${duration(costs.pass_seconds)}`;
  plot(byId("costs"), {
    name: "Cost curve",
    first: 0,
    last: MAX_LENGTH,
    xTitle: "draft tokens verified in one pass",
    xName: (x) => plural(x, "draft token"),
    yLabel: String,
    series: [
      { shape: "bars", tone: "baseline", name, points },
      {
        shape: "dashes",
        tone: "ink",
        name: "what the classic prediction assumes",
        points: level(1, 0, MAX_LENGTH),
      },
    ],
  });
}

const level = (y, first, last) => [first - OVERHANG, last + OVERHANG].map((x) => ({ x, y }));
