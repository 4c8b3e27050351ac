// A job's throughput over time.

import { h, keyedList, setMessage, setText, svg } from "./dom.js";
import { rate } from "./format.js";
import { button } from "./widgets.js";

const HEIGHT = 176;
const MARGIN = { left: 46, right: 14, top: 22, bottom: 36 };
const TIME_UNITS = [[3 * 3600, 3600, "hours"], [180, 60, "minutes"], [0, 1, "seconds"]];

export function throughputPlot() {
  const [latest, units] = [h("span", { class: "figure" }), h("div", { class: "units" })];
  const none = h("p", { class: "placeholder" });
  const picture = svg("svg", { role: "img", height: HEIGHT });
  const frame = h("div", { class: "plot" }, picture);
  let shown = { all: [], seconds: 0, isActive: false };
  let wish = null;

  const chosen = () => shown.all.find((series) => series.unit === wish) ?? shown.all[0];
  const showUnits = keyedList(units, (series) => series.unit, ({ unit }) => {
    const choose = () => {
      wish = unit;
      show();
    };
    const element = button(unit, choose, { class: "quiet small" });
    return { element, update: () => (element.ariaPressed = String(chosen().unit === unit)) };
  });

  function show() {
    const series = chosen();
    const advice = "Print a rate such as “512 samples/s”, or make collectives, and it is plotted here.";
    showUnits(shown.all.length > 1 ? shown.all : []);
    setMessage(none, series ? "" : shown.isActive ? advice : "The job gave no rate.");
    frame.hidden = !series;
    setText(latest, series ? `${rate(series.points.at(-1)[1])} ${series.unit}` : "");
    if (!series || !frame.clientWidth) return;
    picture.ariaLabel = `Throughput over time, last at ${latest.textContent}`;
    picture.replaceChildren(...draw(series, shown.seconds, frame.clientWidth));
  }

  new ResizeObserver(show).observe(frame);
  const head = h("div", { class: "plot-head" }, h("h3", {}, "Throughput"), latest, units);
  return {
    element: h("div", {}, head, frame, none),
    update(all, seconds, isActive) {
      shown = { all, seconds, isActive };
      show();
    },
  };
}

// From 0 to at least `most`, in about `count` steps of 1, 2 or 5 times a power of ten.
function ticks(most, count) {
  const power = 10 ** Math.floor(Math.log10(most / count));
  const step = power * [1, 2, 5, 10].find((factor) => power * factor * count >= most * 0.999);
  return Array.from({ length: Math.ceil(most / step) + 1 }, (_, index) => index * step);
}

function draw({ unit, points }, seconds, width) {
  const end = Math.max(seconds, points.at(-1)[0], 10);
  const [, divisor, timeUnit] = TIME_UNITS.find(([least]) => end >= least);
  const times = ticks(end / divisor, width < 400 ? 4 : 7);
  const rates = ticks(Math.max(...points.map((point) => point[1])) || 1, 4);
  const [left, right, top, bottom] = [MARGIN.left, width - MARGIN.right, MARGIN.top, HEIGHT - MARGIN.bottom];
  const x = (time) => left + (time / times.at(-1)) * (right - left);
  const y = (value) => bottom - (value / rates.at(-1)) * (bottom - top);
  const label = (text, atX, atY, anchor) => svg("text", { x: atX, y: atY, "text-anchor": anchor }, text);
  const line = points.map(([time, value]) => [x(time / divisor), y(value)]);
  return [
    ...rates.flatMap((value) => [
      svg("line", { class: value ? "grid" : "axis", x1: left, x2: right, y1: y(value), y2: y(value) }),
      label(rate(value), left - 8, y(value) + 4, "end"),
    ]),
    ...times.flatMap((time) => [
      svg("line", { class: "axis", x1: x(time), x2: x(time), y1: bottom, y2: bottom + 4 }),
      label(rate(time), x(time), bottom + 17, "middle"),
    ]),
    label(unit, left, 12, "start"),
    label(`${timeUnit} since the start`, (left + right) / 2, HEIGHT - 3, "middle"),
    svg("polygon", { class: "area", points: [[line[0][0], bottom], ...line, [line.at(-1)[0], bottom]].join(" ") }),
    svg("polyline", { class: "curve", points: line.join(" ") }),
    svg("circle", { class: "dot", cx: line.at(-1)[0], cy: line.at(-1)[1], r: 3.5 }),
  ];
}
