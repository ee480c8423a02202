# Starts one process of a job on Azure ML. It needs a POSIX shell, and uses Python where the image has one.
# Its arguments are the paths that Azure filled in, each after a --next, since they come without quotes.
exec 2>&1
distjob_here=$(cd "${0%/*}" && pwd) || exit
. "$distjob_here/job.sh"
for distjob_name in $distjob_paths; do
  distjob_path=$2
  shift 2
  while [ $# -gt 0 ] && [ "$1" != --next ]; do
    distjob_path="$distjob_path $1"
    shift
  done
  export "$distjob_name=$distjob_path"
done
for distjob_name in $distjob_secrets; do
  distjob_value=$(eval "printf %s \"\$DISTJOB_ENCODED_$distjob_name\"" | base64 -d && echo .) || exit
  export "$distjob_name=${distjob_value%.}"
  unset "DISTJOB_ENCODED_$distjob_name"
done

# Azure may set nothing for a job of one process.
case $distjob_distribution in
  tensorflow)
    export TF_CONFIG="${TF_CONFIG:-{\}}"
    distjob_task=$(printf %s "${TF_CONFIG#*\"task\"}" | tr -d ' \n"')
    distjob_node=$(printf %s "$distjob_task" | sed -n 's/.*index:\([0-9]*\).*/\1/p')
    RANK=${distjob_node:=0} LOCAL_RANK=0
    case $distjob_task in *type:ps*) RANK=-1 distjob_node=$((distjob_node + distjob_nodes)) ;; esac
    ;;
  mpi)
    RANK=${OMPI_COMM_WORLD_RANK:-${PMI_RANK:-0}} LOCAL_RANK=${OMPI_COMM_WORLD_LOCAL_RANK:-${MPI_LOCALRANKID:-0}}
    distjob_node=$((RANK / distjob_processes))
    export DISTJOB_HOSTS= MASTER_ADDR="${MASTER_ADDR:-${AZ_BATCH_MASTER_NODE%:*}}"
    ;;
  pytorch) distjob_node=${NODE_RANK:-0} ;;
esac
export RANK="${RANK:-0}" LOCAL_RANK="${LOCAL_RANK:-0}" NODE_RANK="$distjob_node" GROUP_RANK="$distjob_node"
export MASTER_ADDR="${MASTER_ADDR:-127.0.0.1}" MASTER_PORT="${MASTER_PORT:-6105}"
export PET_MASTER_ADDR="$MASTER_ADDR" PET_MASTER_PORT="$MASTER_PORT" PET_NODE_RANK="$NODE_RANK"

mkdir -p "$distjob_here/../code" && cd "$distjob_here/../code" || exit
# Azure saves these two from the folder that it started in.
for distjob_name in outputs logs; do
  [ -e $distjob_name ] || { mkdir -p ../$distjob_name && ln -sn ../$distjob_name $distjob_name; } 2>/dev/null
done
. "$distjob_here/role.sh"
# What a PyTorch job's ranks get on the other backends, where the node agent starts them.
if [ -n "$distjob_torch" ]; then
  export GROUP_WORLD_SIZE="$NNODES" DISTJOB_TORCH_NODE="$NNODES $NODE_RANK $NPROC_PER_NODE $MASTER_ADDR $MASTER_PORT"
  [ -n "$distjob_launcher" ] || export ROLE_NAME=default ROLE_RANK="$RANK" ROLE_WORLD_SIZE="$WORLD_SIZE" \
    TORCHELASTIC_RUN_ID="$DISTJOB_JOB_ID" TORCHELASTIC_RESTART_COUNT=0 TORCHELASTIC_MAX_RESTARTS=0
fi
[ -z "$distjob_launcher" ] || unset RANK LOCAL_RANK
export PYTHONPATH="$distjob_here:$distjob_here/library.zip${PYTHONPATH:+:$PYTHONPATH}"
case $distjob_python in /*) export PATH="${distjob_python%/*}:$PATH" ;; esac

if "$distjob_python" -I -S -c 'import sys; sys.exit(sys.version_info < (3, 9))' 2>/dev/null; then
  exec "$distjob_python" -I -S -c "$distjob_runner" "$distjob_here/library.zip" \
    airflow_provider_distjob.runtime.agent.single_process "$distjob_framework" "$distjob_grace" "$@"
elif [ -n "$distjob_needs_python" ]; then
  echo "[distjob] The image has no Python 3.9 or later named $distjob_python, which this job needs. Set python."
  exit 127
fi
exec "$@"
