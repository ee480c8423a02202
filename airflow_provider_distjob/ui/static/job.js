// Shows the XComs job_progress and job_summary, and the outcome in the task's record. What a job says is only ever set as text.
const POLL_MS = 3000;
const MOST_RANKS = 1024;
const ENDED = ["success", "failed", "skipped", "upstream_failed", "removed"];
const query = new URLSearchParams(location.search);
const [dag, run, task] = ["dag", "run", "task"].map((name) => encodeURIComponent(query.get(name)));
const index = /^\d+$/.test(query.get("index")) ? query.get("index") : -1;
const instance = `../api/v2/dags/${dag}/dagRuns/${run}/taskInstances/${task}`;
const one = (selector) => document.querySelector(selector);
const figures = new Map();
let plotly;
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

// A task that a person has ended leaves no summary. The orphan sweeper saves how its job ended.
async function recordedJob() {
  const record = (await read(`${instance}/state-store/distjob?map_index=${index}`))?.value;
  return record?.ref && { name: record.ref.name, outcome: record.outcome };
}

function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

function fill(section, rows) {
  const cells = (row) => row.map((text) => element("td", text ?? ""));
  one(`${section} tbody`).replaceChildren(...rows.map((row) => element("tr", ...cells(row))));
}

function loadPlotly() {
  return new Promise((onload, onerror) => {
    document.head.append(Object.assign(element("script"), { src: "plotly.js", onload, onerror }));
  });
}

async function plot(metrics) {
  one("#plots").hidden = !Object.keys(metrics).length;
  for (const [name, figure] of figures) {
    if (!Object.hasOwn(metrics, name)) figures.delete(name) && figure.remove();
  }
  const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);
  const axis = () => ({ gridcolor: colour("line"), zeroline: false, automargin: true });
  for (const [name, { points, last }] of Object.entries(metrics)) {
    if (!figures.has(name)) {
      figures.set(name, one("#plots .grid").appendChild(element("figure", element("figcaption"), element("div"))));
    }
    const [caption, area] = figures.get(name).children;
    caption.textContent = `${name}: ${typeof last === "number" && !Number.isInteger(last) ? last.toPrecision(4) : last}`;
    area.hidden = !points.length;
    if (!points.length) continue;
    await (plotly ??= loadPlotly());
    const [x, y] = [0, 1].map((part) => points.map((point) => point[part]));
    const layout = {
      margin: { l: 0, r: 8, t: 8, b: 0 },
      font: { color: colour("muted") },
      paper_bgcolor: colour("panel"),
      plot_bgcolor: colour("panel"),
      xaxis: { ...axis(), title: { text: "step", standoff: 4 } },
      yaxis: axis(),
      uirevision: "kept",
    };
    const line = { x, y, mode: points.length > 20 ? "lines" : "lines+markers", line: { color: colour("plot") } };
    await Plotly.react(area, [line], layout, { displayModeBar: false, responsive: true });
  }
}

// A backend knows how a node ended. Which of its ranks was the cause, only the job's own messages say.
function rankRows([node, span, host, state], incidents) {
  const [first, last = first] = span.split("-").map(Number);
  if (first === last) return [[span, node, host, state]];
  const causes = incidents.filter((incident) => incident.replica === node && !incident.unconfirmed);
  const isBlamed = state.startsWith("failed") && causes.some((cause) => cause.rank !== null);
  return Array.from({ length: last - first + 1 }, (_, offset) => {
    const cause = causes.find(({ rank }) => rank === first + offset);
    const own = cause?.exit_code ? `failed with exit code ${cause.exit_code}` : cause ? "failed" : "ended with its node";
    return [String(first + offset), node, host, isBlamed ? own : state];
  });
}

function noticeOf({ progress, summary, job, hasEnded }) {
  const view = progress?.view;
  if (!hasEnded) return view ? "" : "If this task follows a distributed job, it appears here some seconds after the submit.";
  if (summary || view?.is_finished) return "";
  if (!job) return view ? "The task has ended. This is what it last saw." : "This task followed no distributed job in its latest try.";
  const fate = job.outcome ? `${job.name} has ended (${job.outcome.replace("_", " ")})` : `${job.name} has not been seen to end yet`;
  return `The task has ended, and ${fate}.${view ? " The rest is what the task last saw." : ""}`;
}

async function show(known) {
  const { progress, summary, job } = known;
  const view = progress?.view;
  one("main").hidden = !view;
  one("#notice").textContent = noticeOf(known);
  if (!view) return;
  const state = summary?.state ?? job?.outcome ?? view.state;
  one("#name").textContent = progress.submission;
  one("#state").textContent = state.replace("_", " ");
  one("#state").dataset.state = state;
  one("#reason").textContent = view.reason;

  const [first] = progress.incidents;
  const cause = first && `${first.rank === null ? first.replica : `rank ${first.rank}`}: ${first.summary}\n${first.detail}`;
  const failure = state === "failed" ? (summary?.message ?? cause) : state === "stopping" && cause;
  one("#failure").hidden = !failure;
  one("#failure pre").textContent = failure || "";

  const ranks = view.nodes.flatMap((node) => rankRows(node, progress.incidents));
  fill("#ranks", ranks.slice(0, MOST_RANKS));
  const isCut = view.more_nodes || ranks.length > MOST_RANKS;
  one("#ranks p").textContent = isCut ? "There are more. The nodes that failed come first." : "";
  fill("#timeline", progress.timeline.map(([time, ...rest]) => [new Date(time * 1000).toLocaleString(), ...rest]));
  await plot(progress.metrics);
}

function followTheme() {
  const airflows = window.parent === window ? null : window.parent.document.documentElement;
  const apply = () => {
    const isDark = airflows ? airflows.classList.contains("dark") : matchMedia("(prefers-color-scheme: dark)").matches;
    document.documentElement.classList.toggle("dark", isDark);
    if (shown) show(JSON.parse(shown));
  };
  if (airflows) new MutationObserver(apply).observe(airflows, { attributeFilter: ["class"] });
  apply();
}

async function refresh() {
  let hasEnded = false;
  try {
    hasEnded = ENDED.includes((await read(`${instance}/${index}`))?.state);
    const progress = await xcom("job_progress");
    const summary = hasEnded && progress?.view ? await xcom("job_summary") : null;
    const job = hasEnded && progress && !summary && !progress.view?.is_finished ? await recordedJob() : null;
    const now = JSON.stringify({ progress, summary, job, hasEnded });
    if (now !== shown) await show(JSON.parse((shown = now)));
  } catch (error) {
    shown = undefined;
    one("#notice").textContent = error.message ?? "The page could not load its charts.";
  }
  setTimeout(refresh, hasEnded ? 5 * POLL_MS : POLL_MS);
}

followTheme();
refresh();
