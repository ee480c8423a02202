// Shows a job, and keeps that up to date.
import { plot } from "./charts.js";
import { load } from "./data.js";
import { element, fill, formatSeconds, select } from "./page.js";

const POLL_MS = 3000;
const MAX_RANKS = 1024;
const PHASES = ["queued", "starting", "running", "paused", "stopping"];
const POOL_FIGURES = ["done", "total", "failed", "actors"];
const formatTime = (seconds) => new Date(seconds * 1000).toLocaleString();
let shown;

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

function noticeOf({ progress, summary, record, hasEnded, isThisTask, taskId }) {
  const view = progress?.view;
  const places = view ? [] : (progress?.places ?? []);
  if (!view && summary) return summary.message.split("\n")[0];
  if (places.length && !hasEnded) return places.every((visit) => visit.reason) ? "No place has the job now. The task is looking for one." : "";
  if (!hasEnded && !view) return "If this task follows a distributed job, it appears here some seconds after the submit.";
  const task = isThisTask ? "The task" : `The task ${taskId}`;
  if (hasEnded && record?.outcome) return `${task} has ended, and ${record.name} has ended (${record.outcome.replace("_", " ")}).`;
  if (!hasEnded || summary || view?.is_finished) return isThisTask ? "" : `As the task ${taskId} has seen it.`;
  if (record) return `${task} has ended, and ${record.name} has not been seen to end yet.`;
  if (!view) return "This task followed no distributed job in its latest try.";
  return `No task is waiting for the job now. This is what ${taskId} last saw${progress.time_used ? `, at ${formatTime(progress.time_used.until)}` : ""}.`;
}

// What is known of the job now, which is more than the task saw if the task has stopped watching.
function presentView({ progress: { view }, summary, record, hasEnded }) {
  if (view.is_finished || !hasEnded) return { ...view, state: summary?.state ?? view.state };
  const outcome = summary?.state ?? record?.outcome;
  const finalStates = new Map(record?.view?.nodes.map(([name, , , state]) => [name, state]));
  const nodes = view.nodes.map(([name, span, host, state]) => {
    const now = outcome ? (finalStates.get(name) ?? "ended") : `last seen ${state}`;
    return [name, span, host, ["running", "waiting"].includes(state) ? now : state];
  });
  return { ...view, nodes, state: outcome ?? `last seen ${view.state}`, reason: outcome ? "" : view.reason };
}

function showTime({ progress, summary, record, hasEnded }) {
  const used = progress.time_used;
  select("#time").hidden = !used;
  if (!used) return;
  const seconds = { ...(summary?.time ?? used.seconds) };
  const end = hasEnded ? record?.view?.finished_at : Date.now() / 1000;
  const since = used.current_phase && end && !summary ? Math.max(0, end - used.until) : 0;
  if (since) seconds[used.current_phase] += since;
  const parts = PHASES.map((phase) => {
    const [segment, label] = [element("span"), element("li", `${phase} ${formatSeconds(seconds[phase])}`)];
    segment.className = label.className = phase;
    segment.style.flexGrow = 1000 * seconds[phase];
    return { segment, label };
  });
  const hours = summary ? summary.gpu_hours : used.gpu_seconds !== null && (used.gpu_seconds + since * used.current_gpus) / 3600;
  const gpus = hours ? `, ${hours >= 10 ? hours.toFixed(1) : Number(hours.toPrecision(2))} GPU hours` : "";
  select("#time h2").textContent = `Time: ${formatSeconds(PHASES.reduce((sum, phase) => sum + seconds[phase], 0))}${gpus}`;
  select("#time .bar").replaceChildren(...parts.map(({ segment }) => segment));
  select("#time ul").replaceChildren(...parts.map(({ label }) => label));
}

// Returns the metrics that are worth a chart.
function showPool(metrics, isLive) {
  const isPool = POOL_FIGURES.every((name) => typeof metrics[name]?.last === "number");
  select("#pool").hidden = !isPool;
  if (!isPool) return metrics;
  const { done, total, failed, actors, per_second: rate, seconds_left: left, ...others } = metrics;
  const figures = {
    "Items done": `${done.last.toLocaleString()} of ${total.last.toLocaleString()}`,
    Rate: rate ? `${rate.last.toLocaleString()} per second` : "–",
    Failures: failed.last.toLocaleString(),
    Actors: actors.last.toLocaleString(),
    "Time left": left && isLive ? formatSeconds(left.last) : "–",
  };
  Object.assign(select("#pool progress"), { max: total.last, value: done.last });
  select("#pool dl").replaceChildren(...Object.entries(figures).map(([name, text]) => element("div", element("dt", name), element("dd", text))));
  return { done, actors, ...others };
}

function showRuns(runs) {
  const entry = ({ tool, id, url }) => {
    const link = /^https?:/.test(url) && Object.assign(element("a", id), { href: url, target: "_blank", rel: "noreferrer" });
    return element("span", `${tool} run `, link || id, " ");
  };
  select("#runs").replaceChildren(...runs.map(entry));
}

function showPlaces({ progress, summary, hasEnded }) {
  const places = (summary?.places?.length ? summary.places : progress?.places) ?? [];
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

function failureOf({ progress, summary }, state) {
  const hasStalled = state === "timed_out" && (progress.stalled_rank || summary?.limit === "stall_timeout");
  if (!(hasStalled || state === "failed" || state === "stopping")) return "";
  if (summary) return summary.message;
  const first = progress.stalled_rank ?? progress.incidents[0];
  return first ? `${first.rank === null ? first.replica : `rank ${first.rank}`}: ${first.summary}\n${first.detail}` : "";
}

function show(data) {
  const { progress, summary, record } = data;
  select("main").hidden = !progress?.view;
  select("#notice").textContent = noticeOf(data);
  showPlaces(data);
  if (!progress?.view) return;
  const view = presentView(data);
  select("#name").textContent = progress.submission;
  select("#state").textContent = view.state.replace("_", " ");
  select("#state").dataset.state = view.state;
  select("#reason").textContent = view.reason;
  showRuns(progress.runs ?? []);
  showTime(data);

  const failure = failureOf(data, view.state);
  select("#failure").hidden = !failure;
  select("#failure pre").textContent = failure;

  const slowRanks = progress.slow_ranks ?? [];
  const warnings = [...(summary?.warnings ?? progress.warnings ?? []), ...slowRanks.map(({ message }) => message)];
  select("#warnings").hidden = !warnings.length;
  select("#warnings div").replaceChildren(...warnings.map((text) => element("p", text)));

  const ranks = view.nodes.flatMap((node) => rankRows(node, progress.incidents));
  for (const row of ranks) if (slowRanks.some(({ rank }) => String(rank) === row[0])) row[3] += ", slow";
  fill("#ranks", ranks.slice(0, MAX_RANKS));
  select("#ranks").classList.toggle("without-hosts", !ranks.some(([, , host]) => host));
  const isTruncated = view.more_nodes || ranks.length > MAX_RANKS;
  select("#ranks p").textContent = isTruncated ? "There are more. The nodes that failed come first." : "";
  const ending = record?.view?.finished_at ? [[record.view.finished_at, record.outcome, ""]] : [];
  fill("#timeline", [...progress.timeline, ...ending].map(([time, ...rest]) => [formatTime(time), ...rest]));
  const charted = showPool(progress.metrics, view.state === "running");
  // A pool has no steps, so its figures are plotted in the order in which it reported them.
  plot(charted, select("#pool").hidden ? "step" : "report");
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
  let isFinal = false;
  try {
    const data = await load();
    const now = JSON.stringify(data);
    isFinal = data.hasEnded && (!data.progress?.view || data.summary || data.record?.outcome);
    if (now !== shown) show(JSON.parse((shown = now)));
    else if (data.progress?.view) showTime(data);
  } catch (error) {
    shown = undefined;
    select("#notice").textContent = error.message;
  }
  setTimeout(refresh, isFinal ? 5 * POLL_MS : POLL_MS);
}

followTheme();
refresh();
