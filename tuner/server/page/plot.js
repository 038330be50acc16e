// Small SVG plots over whole numbers, drawn at their real size so that text is never scaled.

import { html, show, svg } from "./dom.js";
import { showWithReadout } from "./readout.js";
import { range } from "./theory.js";

const HEIGHT = 188;
const MARGIN = { top: 10, right: 2, bottom: 36, left: 36 };
const LABEL_PIXELS = 19;
const MAX_BAR_PIXELS = 34;

/**
 * A series is {shape, tone, name, points}, and a point is {x, y, tip}, perhaps with `faint`.
 * The tips at one x are read out together, after `xName(x)`.
 */
export function plot(holder, { name, first, last, top, xTitle, xName, yLabel, series }) {
  const width = holder.clientWidth;
  if (!width) return;
  const ticks = ticksUpTo(
    top ?? Math.max(...series.flatMap((each) => each.points.map((p) => p.y))),
  );
  const floor = HEIGHT - MARGIN.bottom;
  const band = (width - MARGIN.left - MARGIN.right) / (last - first + 1);
  const scale = {
    band,
    x: (value) => tidy(MARGIN.left + (value - first + 0.5) * band),
    y: (value) => tidy(floor - (value / ticks.at(-1)) * (floor - MARGIN.top)),
  };
  const labelled = range(last - first + 1).filter(
    (at) => at % Math.ceil(LABEL_PIXELS / band) === 0,
  );
  const tipped = series.flatMap((each) => each.points).filter((point) => point.tip);
  const bands = range(last - first + 1).map((at) => {
    const tips = tipped.filter(({ x }) => x === first + at).map(({ tip }) => tip);
    const d = `M${tidy(MARGIN.left + at * band)} 0h${tidy(band)}V${floor + 22}h${-tidy(band)}z`;
    const value = `${xName(first + at)}: ${tips.join(", ")}`;
    return tips.length > 0 && svg("path", { class: "band", d, "data-value": value });
  });
  const picture = svg(
    "svg",
    { width, height: HEIGHT, "aria-hidden": true },
    bands,
    ticks.flatMap((tick) => [
      svg("path", {
        class: "grid",
        d: `M${MARGIN.left} ${Math.round(scale.y(tick)) + 0.5}H${width}`,
      }),
      svg("text", { class: "end", x: MARGIN.left - 6, y: scale.y(tick) + 4 }, yLabel(tick)),
    ]),
    labelled.map((at) => svg("text", { x: scale.x(first + at), y: floor + 16 }, first + at)),
    svg("text", { x: scale.x((first + last) / 2), y: HEIGHT - 3 }, xTitle),
    series.map(({ shape, tone, points }) =>
      svg("g", { class: `${shape} ${tone}` }, SHAPES[shape](points, scale)),
    ),
  );
  const keys = series
    .filter((each) => each.name && each.points.length)
    .map(({ shape, tone, name }) =>
      html("li", {}, html("i", { class: `swatch ${shape} ${tone}` }), name),
    );
  showWithReadout(holder, name, picture, html("ul", { class: "legend" }, keys));
}

export const empty = (holder, words) => show(holder, html("p", { class: "empty" }, words));

const SHAPES = {
  bars: (points, scale) => points.map((point) => bar(point, scale)),
  dots: (points, scale) => points.map((point) => dot(point, scale, 4.5)),
  beads: (points, scale) => [
    line(points, scale),
    ...points.map((point) => dot(point, scale, 2.75)),
  ],
  line: (points, scale) => [line(points, scale)],
  dashes: (points, scale) => [line(points, scale)],
};

function bar({ x, y, faint }, scale) {
  const width = tidy(Math.min(MAX_BAR_PIXELS, 0.72 * scale.band));
  const height = tidy(Math.max(1, scale.y(0) - scale.y(y)));
  const box = { x: tidy(scale.x(x) - width / 2), y: tidy(scale.y(0) - height), width, height };
  return svg("rect", { ...box, rx: 2.5, class: faint ? "faint" : "" });
}

const dot = ({ x, y }, scale, r) => svg("circle", { cx: scale.x(x), cy: scale.y(y), r });

const line = (points, scale) =>
  svg("polyline", { points: points.map(({ x, y }) => `${scale.x(x)},${scale.y(y)}`).join(" ") });

/** Round numbers from 0 that reach `top` in five steps or fewer. */
function ticksUpTo(top) {
  const unit = 10 ** Math.floor(Math.log10(top / 5));
  const step = [1, 2, 5, 10].map((each) => each * unit).find((each) => 5 * each >= top);
  return range(Math.ceil(top / step - 1e-9) + 1).map((at) => Number((at * step).toPrecision(6)));
}

const tidy = (pixels) => Math.round(pixels * 10) / 10;
