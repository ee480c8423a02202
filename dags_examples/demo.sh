#!/usr/bin/env bash
# Runs the digits example through `airflow tasks test`, in an Airflow home of its own. Arguments go to that command.
set -euo pipefail

examples=$(cd "$(dirname "$0")" && pwd)
# Settings meant for another Airflow must not point the demo at its database.
unset "${!AIRFLOW@}"
export AIRFLOW_HOME=${DEMO_HOME:-$(dirname "$examples")/build/demo}
export AIRFLOW__CORE__DAGS_FOLDER=$examples AIRFLOW__CORE__LOAD_EXAMPLES=False
mkdir -p "$AIRFLOW_HOME"
log=$AIRFLOW_HOME/demo.log

echo "Preparing Airflow in $AIRFLOW_HOME"
airflow db migrate >"$log" 2>&1 || { cat "$log"; exit 1; }

echo "Running: airflow tasks test train_digits train $*"
# Airflow's own lines stay in the log file.
airflow tasks test train_digits train "$@" 2>&1 | tee -i "$log" | while IFS= read -r line; do
  if [[ $line =~ (\[rank\ [0-9]+\]\ .*|Submitted\ .*|train-[0-9a-f]+\ .*) ]]; then
    shown=${BASH_REMATCH[1]%% \[airflow.*}
    echo "${shown%"${shown##*[! ]}"}"
  fi
done || true

# `airflow tasks test` exits 0 even when the task fails.
if ! grep -Eq 'train-[0-9a-f]+ succeeded\.' "$log" || grep -q 'Task failed with exception' "$log"; then
  tail -n 40 "$log"
  echo "The task failed. Its whole log is in $log" >&2
  exit 1
fi
grep -Eo 'held-out accuracy: [0-9.]+' "$log" | tail -n 1
