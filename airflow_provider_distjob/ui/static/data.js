// Reads what the tab shows from Airflow's REST API: the XComs job_progress and job_summary, and the task's record.
const ENDED = ["success", "failed", "skipped", "upstream_failed", "removed"];
const MAX_OTHER_TASKS = 10;
const query = new URLSearchParams(location.search);
const thisTask = {
  dag_id: query.get("dag"),
  run_id: query.get("run"),
  task_id: query.get("task"),
  map_index: /^\d+$/.test(query.get("index")) ? Number(query.get("index")) : -1,
};

class NotAllowedError extends Error {}

function pathOf(task) {
  const [dag, run, id] = [task.dag_id, task.run_id, task.task_id].map(encodeURIComponent);
  return `../api/v2/dags/${dag}/dagRuns/${run}/taskInstances/${id}`;
}

async function read(path) {
  const reply = await fetch(path);
  if (reply.status === 404) return null;
  if ([401, 403].includes(reply.status)) throw new NotAllowedError("You need to be logged in, and allowed to read this DAG's XComs.");
  if (!reply.ok) throw new Error(`Airflow answered ${reply.status}. Trying again.`);
  return reply.json();
}

// Any other text is where a custom XCom backend has put the value, which this page cannot read.
async function xcom(task, key) {
  const value = (await read(`${pathOf(task)}/xcomEntries/${key}?map_index=${task.map_index}`))?.value;
  if (typeof value !== "string") return value;
  return value.startsWith("{") ? JSON.parse(value) : undefined;
}

async function seenBy(task) {
  const state = (await read(`${pathOf(task)}/${task.map_index}`))?.state;
  const seen = { taskId: task.task_id, isThisTask: task === thisTask, hasEnded: ENDED.includes(state) };
  const progress = (seen.progress = await xcom(task, "job_progress"));
  if (!progress || !(seen.hasEnded || state === "up_for_retry")) return seen;
  seen.summary = (await xcom(task, "job_summary")) ?? (await xcom(task, "job_summary_copy"));
  if (seen.summary || progress.view?.is_finished) return seen;
  // A task that is marked failed or successful pushes no summary, but the orphan sweeper saves the end in its record.
  const record = (await read(`${pathOf(task)}/state-store/distjob?map_index=${task.map_index}`))?.value;
  if (record?.ref && !record.ref.detached) seen.record = { name: record.ref.name, outcome: record.outcome, view: record.last_view };
  if (!progress.view && seen.record?.view) {
    // The task was marked before it had saved anything of its job.
    seen.progress = { submission: record.ref.name, incidents: [], timeline: [], metrics: {}, cursors: {}, view: record.last_view };
  }
  return seen;
}

// The job may be another DAG's, which this user need not be allowed to see.
async function seenByOther(task) {
  try {
    return await seenBy(task);
  } catch (error) {
    if (error instanceof NotAllowedError) return {};
    throw error;
  }
}

async function tasksThatHaveSeen(jobName) {
  const search = new URLSearchParams({ xcom_key: `job_seen_${jobName}`, limit: 100 });
  const entries = (await read(`${pathOf({ ...thisTask, task_id: "~" })}/xcomEntries?${search}`))?.xcom_entries ?? [];
  const others = entries.filter((one) => one.task_id !== thisTask.task_id || one.map_index !== thisTask.map_index);
  return others.sort((a, b) => b.timestamp.localeCompare(a.timestamp)).slice(0, MAX_OTHER_TASKS);
}

// Only a task that reads the job's log has its metrics, and only one that still waits knows what is going on.
function knowledgeOf({ progress, record, hasEnded }) {
  const isFinal = Boolean(progress.view.is_finished || record?.outcome);
  return [isFinal || !hasEnded, Object.keys(progress.cursors).length > 0, isFinal, progress.time_used?.until ?? 0].map(Number);
}

function knowsMore(one, other) {
  const [first, second] = [one, other].map(knowledgeOf);
  return (first.map((value, at) => value - second[at]).find(Boolean) ?? 0) > 0;
}

// A task that only submits or resizes a job sees a moment of it, so its tab shows what the job's other tasks have seen.
export async function load() {
  const own = await seenBy(thisTask);
  if (!own.progress?.job_task) return own;
  const submitter = await seenByOther(own.progress.job_task);
  const jobName = own.progress.job_name || submitter.progress?.job_name;
  const others = jobName ? await Promise.all((await tasksThatHaveSeen(jobName)).map(seenByOther)) : [];
  const candidates = [own, submitter, ...others].filter(({ progress }) => progress?.view && progress.job_name === jobName);
  return candidates.reduce((best, one) => (knowsMore(one, best) ? one : best), candidates[0] ?? own);
}
