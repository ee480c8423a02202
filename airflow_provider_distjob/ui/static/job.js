// Shows the XComs job_progress and job_summary, and the outcome in the task's record. Job output is never inserted as HTML.
const POLL_MS = 3000;
const MAX_RANKS = 1024;
const ENDED = ["success", "failed", "skipped", "upstream_failed", "removed"];
const query = new URLSearchParams(location.search);
const [dag, run, task] = ["dag", "run", "task"].map((name) => encodeURIComponent(query.get(name)));
const index = /^\d+$/.test(query.get("index")) ? query.get("index") : -1;
const instance = `../api/v2/dags/${dag}/dagRuns/${run}/taskInstances/${task}`;
const select = (selector) => document.querySelector(selector);
const figures = new Map();
let shown;

async function read(path) {
  const reply = await fetch(path);
  if (reply.status === 404) return null;
  if ([401, 403].includes(reply.status)) throw new Error("You need to be logged in, and allowed to read this DAG's XComs.");
  if (!reply.ok) throw new Error(`Airflow answered ${reply.status}. Trying again.`);
  return reply.json();
}

async function xcom(key) {
  const value = (await read(`${instance}/xcomEntries/${key}?map_index=${index}`))?.value;
  if (typeof value !== "string") return value;
  if (value.startsWith("{")) return JSON.parse(value);
  throw new Error("This Airflow keeps XComs outside its database, where this page cannot read them.");
}

// A task marked failed or successful pushes no summary, but the orphan sweeper saves its job's outcome in the record.
async function recordedJob() {
  const record = (await read(`${instance}/state-store/distjob?map_index=${index}`))?.value;
  return record?.ref && { name: record.ref.name, outcome: record.outcome };
}

function element(tag, ...children) {
  const node = document.createElement(tag);
  node.append(...children);
  return node;
}

function fill(section, rows) {
  const cells = (row) => row.map((text) => element("td", text ?? ""));
  select(`${section} tbody`).replaceChildren(...rows.map((row) => element("tr", ...cells(row))));
}

// uPlot's default format keeps three decimals, which would show a learning rate as 0.
function formatNumber(value) {
  if (value === null) return "–";
  const rounded = Number(value.toPrecision(7));
  return rounded && (Math.abs(rounded) < 1e-4 || Math.abs(rounded) >= 1e7) ? rounded.toExponential() : String(rounded);
}

function createChart(area) {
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
    series: [{ label: "step", value }, { label: "value", value, stroke: colour("plot"), width: 2, points }],
  };
  const chart = new uPlot(options, [[], []], area);
  new ResizeObserver(() => chart.setSize(size())).observe(area);
  return chart;
}

function plot(metrics) {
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
      figures.set(name, { figure, chart: createChart(figure.lastChild) });
    }
    const { figure, chart } = figures.get(name);
    const [caption, area] = figure.children;
    caption.textContent = `${name}: ${typeof last === "number" && !Number.isInteger(last) ? last.toPrecision(4) : last}`;
    Object.assign(area, { hidden: !points.length, role: "img", ariaLabel: `Chart of ${points.length} points` });
    // uPlot needs ascending steps, but a job that resumes from a checkpoint reports earlier steps again.
    const sorted = [...points].sort(([a], [b]) => a - b);
    const { min, max } = chart.scales.x;
    const isZoomed = min > chart.data[0][0] || max < chart.data[0].at(-1);
    chart.setData([sorted.map(([step]) => step), sorted.map(([, value]) => value)], !isZoomed);
    if (isZoomed) chart.redraw();
  }
}

// The backend reports one state per node. The job's incidents say which of that node's ranks failed.
function rankRows([node, span, host, state], incidents) {
  const [first, last = first] = span.split("-").map(Number);
  const causes = incidents.filter((incident) => incident.replica === node && !incident.unconfirmed);
  // A pipe or a later command can hide a rank's failure from its node.
  const stateOf = (cause) => (cause && state === "finished" ? "failed, but its command succeeded" : state);
  if (first === last) return [[span, node, host, stateOf(causes[0])]];
  const isBlamed = state.startsWith("failed") && causes.some((cause) => cause.rank !== null);
  return Array.from({ length: last - first + 1 }, (_, offset) => {
    const cause = causes.find(({ rank }) => rank === first + offset);
    let rankState = cause ? "failed" : "ended with its node";
    if (cause?.exit_code) rankState += ` with exit code ${cause.exit_code}`;
    return [String(first + offset), node, host, isBlamed ? rankState : stateOf(cause)];
  });
}

function noticeOf({ progress, summary, job, hasEnded }) {
  const view = progress?.view;
  const places = view ? [] : (progress?.places ?? []);
  if (places.length && summary) return summary.message.split("\n")[0];
  if (places.length && !hasEnded) return places.every((visit) => visit.reason) ? "No place has the job now. The task is looking for one." : "";
  if (!hasEnded) return view ? "" : "If this task follows a distributed job, it appears here some seconds after the submit.";
  if (summary || view?.is_finished) return "";
  if (!job) return view ? "The task has ended. This is what it last saw." : "This task followed no distributed job in its latest try.";
  const outcome = job.outcome ? `${job.name} has ended (${job.outcome.replace("_", " ")})` : `${job.name} has not been seen to end yet`;
  return `The task has ended, and ${outcome}.${view ? " The rest is what the task last saw." : ""}`;
}

function formatSeconds(seconds) {
  if (seconds === null) return "";
  if (seconds < 120) return `${Math.round(seconds)} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

function showPlaces({ progress, summary, hasEnded }) {
  const places = summary?.places ?? progress?.places ?? [];
  const isListedTwice = ({ conn_id, entry }) => places.some((other) => other.conn_id === conn_id && other.entry !== entry);
  const nameOf = (visit) => (visit.conn_id ?? "this machine") + (isListedTwice(visit) ? ` (entry ${visit.entry})` : "");
  const present = places.find((visit) => !visit.reason);
  select("#places").hidden = !places.length;
  select("#place").textContent = present ? `at ${nameOf(present)}` : "";
  const row = (visit) => [
    new Date(visit.since).toLocaleString(),
    nameOf(visit),
    visit.job ?? "not submitted",
    formatSeconds(visit.waited_seconds),
    visit.reason || (hasEnded ? "it ended here" : "it is here now"),
  ];
  fill("#places", places.map(row));
}

function show(data) {
  const { progress, summary, job } = data;
  const view = progress?.view;
  select("main").hidden = !view;
  select("#notice").textContent = noticeOf(data);
  showPlaces(data);
  if (!view) return;
  const state = summary?.state ?? job?.outcome ?? view.state;
  select("#name").textContent = progress.submission;
  select("#state").textContent = state.replace("_", " ");
  select("#state").dataset.state = state;
  select("#reason").textContent = view.reason;

  const [first] = progress.incidents;
  const cause = first && `${first.rank === null ? first.replica : `rank ${first.rank}`}: ${first.summary}\n${first.detail}`;
  const failure = { failed: summary?.message ?? cause, stopping: cause }[state];
  select("#failure").hidden = !failure;
  select("#failure pre").textContent = failure || "";

  const warnings = summary?.warnings ?? progress.warnings ?? [];
  select("#warnings").hidden = !warnings.length;
  select("#warnings div").replaceChildren(...warnings.map((text) => element("p", text)));

  const ranks = view.nodes.flatMap((node) => rankRows(node, progress.incidents));
  fill("#ranks", ranks.slice(0, MAX_RANKS));
  select("#ranks").classList.toggle("without-hosts", !ranks.some(([, , host]) => host));
  const isTruncated = view.more_nodes || ranks.length > MAX_RANKS;
  select("#ranks p").textContent = isTruncated ? "There are more. The nodes that failed come first." : "";
  fill("#timeline", progress.timeline.map(([time, ...rest]) => [new Date(time * 1000).toLocaleString(), ...rest]));
  plot(progress.metrics);
}

function followTheme() {
  const airflowRoot = window.parent === window ? null : window.parent.document.documentElement;
  const apply = () => {
    const isDark = airflowRoot ? airflowRoot.classList.contains("dark") : matchMedia("(prefers-color-scheme: dark)").matches;
    document.documentElement.classList.toggle("dark", isDark);
    if (shown) show(JSON.parse(shown));
  };
  if (airflowRoot) new MutationObserver(apply).observe(airflowRoot, { attributeFilter: ["class"] });
  apply();
}

async function refresh() {
  let hasEnded = false;
  try {
    hasEnded = ENDED.includes((await read(`${instance}/${index}`))?.state);
    const progress = await xcom("job_progress");
    const summary = hasEnded && (progress?.view || progress?.places?.length) ? await xcom("job_summary") : null;
    const job = hasEnded && progress && !summary && !progress.view?.is_finished ? await recordedJob() : null;
    const now = JSON.stringify({ progress, summary, job, hasEnded });
    if (now !== shown) show(JSON.parse((shown = now)));
  } catch (error) {
    shown = undefined;
    select("#notice").textContent = error.message;
  }
  setTimeout(refresh, hasEnded ? 5 * POLL_MS : POLL_MS);
}

followTheme();
refresh();
