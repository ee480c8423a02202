# Starts one node of a job in its pod. It needs a POSIX shell, and uses Python where the image has one.
exec 2>&1
here=${0%/*}
export PYTHONPATH="$here:$here/library.zip${PYTHONPATH:+:$PYTHONPATH}"
export DISTJOB_INDEX="${DISTJOB_INDEX:-0}" DISTJOB_STARTED_FILE="$DISTJOB_SCRATCH/.started"
trap 'exit 143' TERM INT
trap 'exit 0' USR1
. "$here/job.sh"
# So that `python` and `mpirun` in a command are those of the interpreter that was asked for.
case $python in /*) export PATH="${python%/*}:$PATH" ;; esac

[ -z "$DISTJOB_WORKING_DIR" ] || { mkdir -p "$DISTJOB_WORKING_DIR" && cd "$DISTJOB_WORKING_DIR"; } || exit
[ -z "$has_checkpoints" ] || mkdir -p "$DISTJOB_CHECKPOINT_DIR" || exit
if [ -f "$here/code.tar.gz" ]; then
  tar -xzf "$here/code.tar.gz" 2>/dev/null || "$python" -m tarfile -e "$here/code.tar.gz" . || exit
fi

if ! "$python" -S -c 'import sys; sys.exit(sys.version_info < (3, 9))' 2>/dev/null; then
  if [ -n "$needs_python" ]; then
    echo "[distjob] The image has no Python 3.9 or later named $python, which $needs_python needs. Set python."
    exit 127
  fi
  python=
fi

resolves() {
  if command -v getent; then getent hosts "$1"
  elif [ -n "$python" ]; then "$python" -S -c 'import socket, sys; socket.getaddrinfo(sys.argv[1], 0)' "$1"
  elif command -v nslookup; then nslookup "$1"; fi
} >/dev/null 2>&1

any_resolves() { # BEFORE COUNT AFTER
  number=0
  while [ $number -lt "$2" ]; do
    resolves "$1$number$3" && return
    number=$((number + 1))
  done
  false
}

# Stops a parameter server when the deciding pods are gone, even if no task is watching. Those pods have a DNS name while
# they are ready. Only an answer from a working DNS counts. A pod is also unready while its node is unreachable, so this
# waits for longer than Kubernetes does before it evicts such a pod.
release_when_alone() {
  # First wait until they have been seen, since they may still be waiting for their machines.
  until a_decider_lives || { [ -n "$python" ] && [ -n "$has_rendezvous" ] && [ -e "$DISTJOB_STARTED_FILE" ]; }; do sleep 1; done
  alone=0
  while [ $alone -lt "${DISTJOB_SERVER_LINGER:-360}" ]; do
    sleep 5 || return
    if resolves kubernetes.default && ! a_decider_lives && resolves kubernetes.default; then
      alone=$((alone + 5))
    else
      alone=0
    fi
  done
  echo "[distjob] The job's work has ended, so this node stops."
  kill -USR1 $$
}
[ -z "$serves" ] || release_when_alone &

if [ -z "$python" ] || [ -z "$has_rendezvous" ]; then
  # A pod has no address until it is placed, and may have none once it has finished, so this wait has an end.
  tries=0
  for peer in $peers; do
    until [ $tries -ge $patience ] || resolves "$peer"; do
      tries=$((tries + 1))
      [ $tries = 15 ] && echo "[distjob] Waiting for the pod $peer to get an address."
      sleep 1
    done
  done
  # Give the other pods time to resolve this one, which may finish at once.
  [ -z "$peers" ] || sleep 2
fi
[ -z "$python" ] || exec "$python" -m airflow_provider_distjob.runtime.agent.main "$here/plan.json" "$DISTJOB_ROLE-$DISTJOB_INDEX"
: >"$DISTJOB_STARTED_FILE"

set_env
stopped=
"$@" &
child=$!
trap 'stopped=143; kill -TERM $child 2>/dev/null' TERM INT
trap 'stopped=0; kill -TERM $child 2>/dev/null' USR1
until wait $child 2>/dev/null; code=$?; ! kill -0 $child 2>/dev/null; do :; done
# A container runtime drops the output that it has not copied by the time the container ends.
[ -z "$stopped" ] && { sleep 1; exit $code; }

# What the command leaves behind gets its grace period too. As process 1, "every process" is this container's.
if [ $$ = 1 ] && kill -s TERM -- -1 2>/dev/null; then
  while kill -s 0 -- -1 2>/dev/null; do sleep 1; done
fi
# A rank that exits with 0 when it is told to stop has not finished its work.
exit $stopped
