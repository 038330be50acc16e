// The four charts: what happened, beside what theory and the cost curve expect.

import { byId, count, duration, percent, plural, times } from "./dom.js";
import { empty, plot } from "./plot.js";
import * as theory from "./theory.js";

const MAX_LENGTH = 16;
const THIN_DRAFTS = 8;
/** A level line overhangs the first and last bars by this much of a band. */
const OVERHANG = 0.45;

export function drawCharts(status, race, source) {
  const isFixed = source === "fixed" && status.draft;
  const positions = isFixed ? race.latestPositions() : status.positions;
  if (positions[0]?.reached) {
    drawPositions(positions, isFixed ? "speculative" : "auto");
    drawLengths(positions, isFixed ? "speculative" : "auto");
  } else {
    const words = isFixed ? "Run a fixed K to see this." : "The tuner has drafted nothing yet.";
    for (const id of ["positions", "lengths"]) empty(byId(id), words);
  }
  drawSpeedups(race, status.costs);
  drawCosts(status.costs);
}

function drawPositions(positions, tone) {
  const alpha = theory.acceptance(positions);
  const last = Math.min(positions.length, MAX_LENGTH);
  const points = positions.slice(0, last).flatMap(({ reached, accepted }, at) => {
    const tip = `Position ${at + 1}: ${count(accepted)} of ${count(reached)} accepted`;
    return reached ? [{ x: at + 1, y: accepted / reached, tip, faint: reached < THIN_DRAFTS }] : [];
  });
  const name = points.some((each) => each.faint)
    ? `measured (pale: under ${THIN_DRAFTS} drafts)`
    : "measured";
  plot(byId("positions"), {
    first: 1,
    last,
    top: 1,
    xTitle: "position in the draft",
    yLabel: percent,
    about: tips(points),
    series: [
      { shape: "bars", tone, name, points },
      {
        shape: "dashes",
        tone: "ink",
        name: `α = ${alpha.toFixed(2)}`,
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
  const pointsOf = (shares, who) =>
    shares.map((y, x) => ({ x, y, tip: `${x}${more(x)} accepted: ${percent(y)} ${who}` }));
  const points = pointsOf(theory.lengthShares(positions), "of drafts");
  const expected = pointsOf(theory.geometricShares(positions, alpha), "if geometric");
  plot(byId("lengths"), {
    first: 0,
    last,
    xTitle: `draft tokens accepted${more(last) && `, up to ${last} or more`}`,
    yLabel: percent,
    about: tips(points),
    series: [
      { shape: "bars", tone, name: plural(positions[0].reached, "draft"), points },
      { shape: "beads", tone: "ink", name: "geometric, cut where drafts end", points: expected },
    ],
  });
}

function drawSpeedups(race, costs) {
  const alpha = theory.acceptance(race.allPositions());
  if (Number.isNaN(alpha)) {
    return empty(byId("speedups"), "Compare to measure one K, or sweep to measure seven.");
  }
  const curve = (speedup) =>
    costs?.draft
      ? theory.range(MAX_LENGTH + 1).map((x) => ({ x, y: speedup(alpha, x, costs) }))
      : [];
  const points = race.speedupsByLength().map(([x, y]) => ({ x, y, tip: `K = ${x}: ${times(y)}` }));
  const tuner = race.tunerSpeedup();
  plot(byId("speedups"), {
    first: 0,
    last: MAX_LENGTH,
    xTitle: "draft length K",
    yLabel: (ratio) => `${ratio}×`,
    about: tips(points) || "Nothing is measured without a baseline.",
    series: [
      { shape: "line", tone: "baseline", points: level(1, 0, MAX_LENGTH) },
      {
        shape: "dashes",
        tone: "ink",
        name: "classic formula",
        points: curve(theory.classicSpeedup),
      },
      {
        shape: "line",
        tone: "speculative",
        name: "cost curve",
        points: curve(theory.machineSpeedup),
      },
      {
        shape: "line",
        tone: "auto",
        name: "tuner",
        points: tuner ? level(tuner, 0, MAX_LENGTH) : [],
      },
      { shape: "dots", tone: "speculative", name: "measured", points },
    ],
  });
}

function drawCosts(costs) {
  if (!costs) return empty(byId("costs"), "The target has not been timed yet.");
  const points = costs.verify.slice(0, MAX_LENGTH + 1).map((y, x) => {
    const tip = `${plural(x, "draft token")}: ${duration(y * costs.pass_seconds)}`;
    return { x, y, tip };
  });
  const name = `1× = ${duration(costs.pass_seconds)}`;
  plot(byId("costs"), {
    first: 0,
    last: MAX_LENGTH,
    xTitle: "draft tokens verified in one pass",
    yLabel: (ratio) => `${ratio}×`,
    about: tips(points),
    series: [
      { shape: "bars", tone: "baseline", name, points },
      {
        shape: "dashes",
        tone: "ink",
        name: "as the classic formula assumes",
        points: level(1, 0, MAX_LENGTH),
      },
    ],
  });
}

const level = (y, first, last) => [first - OVERHANG, last + OVERHANG].map((x) => ({ x, y }));

const tips = (points) => points.map((each) => each.tip).join(". ");
