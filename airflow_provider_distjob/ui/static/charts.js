// Draws a chart of each metric.
import { element, select } from "./page.js";

const figures = new Map();

// uPlot's default format keeps three decimals, which would show a learning rate as 0.
function formatNumber(value) {
  if (value === null) return "–";
  const rounded = Number(value.toPrecision(7));
  return rounded && (Math.abs(rounded) < 1e-4 || Math.abs(rounded) >= 1e7) ? rounded.toExponential() : String(rounded);
}

function createChart(area, xLabel) {
  // Colours are functions, so that each redraw follows the current theme.
  const colour = (name) => () => getComputedStyle(document.body).getPropertyValue(`--${name}`);
  const grid = { stroke: colour("line"), width: 1 };
  const axis = { stroke: colour("muted"), grid, ticks: grid, values: (_, ticks) => ticks.map(formatNumber) };
  const widthOfLabels = (_, labels) => 20 + 7 * Math.max(0, ...(labels ?? []).map((label) => label.length));
  const value = (_, number) => formatNumber(number);
  const points = { show: (chart) => chart.data[0].length <= 20 };
  // uPlot loops for ever on an axis whose span is within floating-point error of its values, so such a span is widened.
  const range = (_, min, max) => (max - min > Math.abs(max) * 1e-10 ? [min, max] : uPlot.rangeNum(min, max, 0.1, true));
  const size = () => ({ width: area.clientWidth, height: 150 });
  const options = {
    ...size(),
    scales: { x: { time: false, range } },
    axes: [{ ...axis, size: 30, space: 70 }, { ...axis, size: widthOfLabels }],
    series: [{ label: xLabel, value }, { label: "value", value, stroke: colour("plot"), width: 2, points }],
  };
  const chart = new uPlot(options, [[], []], area);
  new ResizeObserver(() => chart.setSize(size())).observe(area);
  return chart;
}

export function plot(metrics, xLabel) {
  select("#plots").hidden = !Object.keys(metrics).length;
  for (const [name, { figure, chart }] of figures) {
    if (Object.hasOwn(metrics, name)) continue;
    figures.delete(name);
    chart.destroy();
    figure.remove();
  }
  for (const [name, { points, last }] of Object.entries(metrics)) {
    if (!figures.has(name)) {
      const figure = select("#plots .grid").appendChild(element("figure", element("figcaption"), element("div")));
      figures.set(name, { figure, chart: createChart(figure.lastChild, xLabel) });
    }
    const { figure, chart } = figures.get(name);
    const [caption, area] = figure.children;
    caption.textContent = `${name}: ${typeof last === "number" && !Number.isInteger(last) ? last.toPrecision(4) : last}`;
    Object.assign(area, { hidden: points.length < 2, role: "img", ariaLabel: `Chart of ${points.length} points` });
    // uPlot needs ascending steps, but a job that resumes from a checkpoint reports earlier steps again.
    const sorted = [...points].sort(([a], [b]) => a - b);
    const { min, max } = chart.scales.x;
    const isZoomed = min > chart.data[0][0] || max < chart.data[0].at(-1);
    chart.setData([sorted.map(([step]) => step), sorted.map(([, value]) => value)], !isZoomed);
    if (isZoomed) chart.redraw();
  }
}
