# Starts one node of a job in its pod. It needs a POSIX shell, and uses Python where the image has one.
exec 2>&1
here=${0%/*}
export PYTHONPATH="$here:$here/library.zip${PYTHONPATH:+:$PYTHONPATH}"
trap 'exit 143' TERM INT
. "$here/job.sh"

mkdir -p "$DISTJOB_CHECKPOINT_DIR" || exit
if [ -f "$here/code.tar.gz" ]; then
  tar -xzf "$here/code.tar.gz" 2>/dev/null || "$python" -m tarfile -e "$here/code.tar.gz" . || exit
fi

if "$python" -S -c 'import sys; sys.exit(sys.version_info < (3, 9))' 2>/dev/null; then
  "$python" -m airflow_provider_distjob.runtime.gathering "$here/plan.json" "$replica" &
  wait $! || exit
  : >"$started"
  exec "$python" -m airflow_provider_distjob.runtime.node "$here/plan.json" "$replica"
elif [ -n "$needs_python" ]; then
  echo "[distjob] The image has no Python 3.9 or later named $python, which $needs_python needs. Set python."
  exit 127
fi

resolves() {
  if command -v getent; then getent hosts "$1"; elif command -v nslookup; then nslookup "$1"; fi
} >/dev/null 2>&1

# A pod has no address until it is placed, and none once it has finished, so this wait has an end.
tries=0
for peer in $peers; do
  until [ $tries -ge 300 ] || resolves "$peer"; do
    tries=$((tries + 1))
    [ $tries = 15 ] && echo "[distjob] Waiting for the pod $peer to get an address."
    sleep 1
  done
done
: >"$started"

wire
"$@" &
child=$!
trap 'stopped=1; kill -TERM $child 2>/dev/null' TERM INT
until wait $child 2>/dev/null; code=$?; ! kill -0 $child 2>/dev/null; do :; done
# A container runtime drops the output that it has not copied by the time the container ends.
[ -z "$stopped" ] && { sleep 1; exit $code; }

# What the command leaves behind gets its grace period too. As process 1, "every process" is this container's.
if [ $$ = 1 ] && kill -s TERM -- -1 2>/dev/null; then
  while kill -s 0 -- -1 2>/dev/null; do sleep 1; done
fi
# A rank that exits with 0 when it is told to stop has not finished its work.
exit 143
