# Both sides of a job whose launcher starts its ranks. It needs a POSIX shell, and OpenSSH if the workers are remote.
#   serve                       be a worker
#   launch STARTER COMMAND...   be the launcher
#   rehost SCRIPT               give a running launcher its new hosts, and tell the script, if there is one
#   as PROGRAM ARGUMENT...      run a launcher's program with this job's hosts as its default
library=${0%/*}
own=$DISTJOB_SCRATCH/mpi
session=/dev/shm/.distjob-session

fail() { echo "[distjob] $*" >&2; exit 1; }
quoted() { printf "'%s' " "$(printf '%s.' "$1" | sed "s/'/'\\\\''/g")" | sed "\$s/\\.' \$/' /"; }
real_program() { PATH=$DISTJOB_OWN_PATH command -v "$1"; }

prepare() {
  export DISTJOB_OWN_PATH="$PATH"
  mkdir -p "$own/bin" && chmod 700 "$own" || exit
  for program in ssh mpirun mpiexec horovodrun deepspeed ds; do
    real_program $program >/dev/null || continue
    printf '#!/bin/sh\nexec /bin/sh %s as %s "$@"\n' "$(quoted "$0")" $program >"$own/bin/$program"
    chmod +x "$own/bin/$program"
  done
  export PATH="$own/bin:$PATH"
  [ -n "$DISTJOB_SSH_PORT" ] || { rm -f "$own/bin/ssh"; return; }

  # One key, made for this job, authenticates both the launcher and the workers.
  (umask 077 && cat "$library/ssh-key" >"$own/key") || exit
  echo "* $(cat "$library/ssh-key.pub")" >"$own/known_hosts"
  cat >"$own/ssh_config" <<END
Host *$DISTJOB_JOB_ID*
  Port $DISTJOB_SSH_PORT
  IdentityFile $own/key
  IdentitiesOnly yes
  UserKnownHostsFile $own/known_hosts
  BatchMode yes
  ConnectTimeout 10
  ConnectionAttempts 10
  ServerAliveInterval 60
  ServerAliveCountMax 10
Host *
  Include ~/.ssh/config /etc/ssh/ssh_config
END
}

serve() {
  sshd=$(PATH=$PATH:/usr/sbin:/usr/local/sbin command -v sshd) ||
    fail "The image has no sshd, through which the launcher starts ranks here. Install OpenSSH's server and client."
  prepare
  export DISTJOB_WORKER="$DISTJOB_ROLE-$DISTJOB_INDEX"
  # What starts over ssh would not have the container's variables. They hold secrets, so they stay in memory.
  (umask 077 && { export -p; echo "cd $(quoted "$PWD")"; } >$session) || exit
  mkdir -p /run/sshd /var/empty 2>/dev/null
  cat >"$own/sshd_config" <<END
Port $DISTJOB_SSH_PORT
HostKey $own/key
AuthorizedKeysFile $library/ssh-key.pub
AuthenticationMethods publickey
StrictModes no
PidFile none
MaxStartups 1000
LogLevel ERROR
ForceCommand exec /bin/sh -c '. $session; eval "\$SSH_ORIGINAL_COMMAND"'
END
  exec "$sshd" -D -e -f "$own/sshd_config"
}

write_hosts() {
  for host in $DISTJOB_HOSTS; do echo "$host slots=$DISTJOB_SLOTS"; done >"$own/hostfile"
  sed 's/ slots=/:/' "$own/hostfile" >"$own/hosts.new" && mv "$own/hosts.new" "$own/hosts"
}

offer_hosts() {
  printf '#!/bin/sh\ncat %s\n' "$(quoted "$own/hosts")" >"$own/discover_hosts.sh"
  chmod +x "$own/discover_hosts.sh"
  export DISTJOB_HOSTFILE="$own/hostfile" DISTJOB_DISCOVERY_SCRIPT="$own/discover_hosts.sh"
  [ -n "$DISTJOB_SSH_PORT" ] || return
  # Link the files to where commands written for Kubeflow and Arena look, unless that is taken or not writable.
  for link in hostfile:/etc/mpi/hostfile hostfile:/job/hostfile hosts:/etc/edl/hostfile \
    hostfile:/openmpi/generated/hostfile discover_hosts.sh:/etc/mpi/discover_hosts.sh \
    discover_hosts.sh:/etc/edl/discover_hosts.sh; do
    path=${link#*:}
    mkdir -p "${path%/*}" && ln -s "$own/${link%%:*}" "$path"
  done 2>/dev/null
}

wait_for_workers() {
  real_program ssh >/dev/null || fail "The image has no ssh, with which the launcher reaches the workers. Install OpenSSH."
  began=$(date +%s)
  patience=${DISTJOB_WORKER_TIMEOUT:-1800}
  for host in $DISTJOB_HOSTS; do
    told=
    until said=$(ssh -n -o ConnectionAttempts=1 "$host" "echo 'export DISTJOB_COLLECTOR=\"$DISTJOB_COLLECTOR\"' >>$session" 2>&1); do
      waited=$(($(date +%s) - began))
      [ $waited -lt "$patience" ] || fail "The worker $host did not answer in $patience s (DISTJOB_WORKER_TIMEOUT): $said"
      [ -n "$told" ] || [ $waited -lt 10 ] || { told=1; echo "[distjob] Waiting for the worker $host: $said"; }
      sleep 1
    done
  done
}

default() { eval "export $1=\"\${$1-\$2}\""; }

# Open MPI renamed its settings in version 5. MPICH and Intel MPI read the HYDRA ones.
set_defaults() {
  export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
  export OMPI_MCA_orte_default_hostfile="$own/hostfile" PRTE_MCA_prte_default_hostfile="$own/hostfile"
  export HYDRA_HOST_FILE="$own/hosts" I_MPI_HYDRA_HOST_FILE="$own/hosts"
  # Every job on a machine would bind its ranks to the same first cores.
  default OMPI_MCA_hwloc_base_binding_policy none
  default PRTE_MCA_hwloc_default_binding_policy none
  if [ -n "$DISTJOB_SSH_PORT" ]; then
    export OMPI_MCA_orte_keep_fqdn_hostnames=1 PRTE_MCA_prte_keep_fqdn_hostnames=1 HYDRA_LAUNCHER_EXEC="$own/bin/ssh"
    default PRTE_MCA_plm_ssh_agent "$own/bin/ssh"
  else
    # Ranks on one machine share memory, and have no use for the network.
    default OMPI_MCA_btl ^tcp
    default FI_TCP_IFACE "$GLOO_SOCKET_IFNAME"
    default FI_SOCKETS_IFACE "$GLOO_SOCKET_IFNAME"
  fi
}

launch() {
  starter=$1
  shift
  prepare
  write_hosts
  offer_hosts
  echo "$DISTJOB_COLLECTOR" >"$own/collector"
  set_defaults
  [ -z "$DISTJOB_SSH_PORT" ] || wait_for_workers
  [ "$starter" != own ] || exec "$@"

  # Pass the command in one variable, since a launcher would take some arguments, such as ":", for its own.
  DISTJOB_RANK_COMMAND=$(for word; do quoted "$word"; done)
  export DISTJOB_RANK_COMMAND
  set -- /bin/sh "$library/mpi.sh" rank
  if [ "$starter" = elastic ]; then
    real_program horovodrun >/dev/null || fail "There is no horovodrun on the job's PATH. Install Horovod, with Gloo."
    exec horovodrun -np "$WORLD_SIZE" --min-np $((minWorkers * NPROC_PER_NODE)) \
      --max-np $((maxWorkers * NPROC_PER_NODE)) --host-discovery-script "$DISTJOB_DISCOVERY_SCRIPT" "$@"
  elif real_program mpirun >/dev/null; then
    is_hydra mpirun || set -- -x DISTJOB_RANK_COMMAND "$@"
    exec mpirun -np "$WORLD_SIZE" "$@"
  elif real_program horovodrun >/dev/null; then
    exec horovodrun -np "$WORLD_SIZE" "$@"
  fi
  fail "There is no mpirun on the job's PATH. Install Open MPI or MPICH."
}

rehost() {
  export DISTJOB_OWN_PATH="$PATH" PATH="$own/bin:$PATH"
  until [ -e "$own/collector" ]; do sleep 1; done
  DISTJOB_COLLECTOR=$(cat "$own/collector")
  [ -z "$DISTJOB_SSH_PORT" ] || wait_for_workers
  write_hosts
  [ -z "$1" ] || sh "$1" "$DISTJOB_CHANGED" || exit
  [ -n "$DISTJOB_SSH_PORT" ] || return 0
  # A launcher blacklists a host that disappears, so wait until it has stopped using each host that is to be removed.
  for host in $DISTJOB_LEAVING; do
    echo "$host" >"$own/leaving"
    while grep -lsawFf "$own/leaving" /proc/[0-9]*/cmdline | xargs grep -qsa ssh_config /dev/null; do sleep 1; done
  done
}

rank() {
  export RANK="${OMPI_COMM_WORLD_RANK:-${PMI_RANK:-$HOROVOD_RANK}}"
  export LOCAL_RANK="${OMPI_COMM_WORLD_LOCAL_RANK:-${MPI_LOCALRANKID:-$HOROVOD_LOCAL_RANK}}"
  eval "set -- $DISTJOB_RANK_COMMAND"
  [ -n "$DISTJOB_COLLECTOR" ] && command -v "$DISTJOB_PYTHON" >/dev/null || exec "$@"
  exec "$DISTJOB_PYTHON" -c 'from airflow_provider_distjob.runtime.ranks.log_forwarding import main; main()' "$@"
}

is_hydra() { "$(real_program "$1")" --version 2>&1 | grep -qE 'HYDRA|Intel'; }

as() {
  name=$1
  program=$(real_program "$name")
  shift
  case $name in
    ssh) set -- -F "$own/ssh_config" "$@" ;;
    mpirun | mpiexec)
      # The workers cannot look up the launcher's short name.
      if [ -n "$DISTJOB_SSH_PORT" ] && is_hydra "$name"; then set -- -localhost "$DISTJOB_IP" "$@"; fi
      ;;
    horovodrun)
      case " $*" in
        *" -H"* | *" --host"*) ;;
        *" --min-n"* | *" --max-n"*) set -- --host-discovery-script "$DISTJOB_DISCOVERY_SCRIPT" "$@" ;;
        *) set -- --hostfile "$DISTJOB_HOSTFILE" "$@" ;;
      esac
      ;;
    deepspeed | ds)
      set -- --master_addr "$MASTER_ADDR" --master_port "$MASTER_PORT" --no_ssh_check "$@"
      if [ -n "$DISTJOB_SSH_PORT" ]; then
        # With one worker, deepspeed would otherwise train on the launcher, which has no GPU.
        set -- --hostfile "$DISTJOB_HOSTFILE" --force_multi "$@"
      elif [ -z "$CUDA_VISIBLE_DEVICES" ]; then
        # With a hostfile, deepspeed numbers GPUs from 0 and ignores which ones the job has reserved.
        set -- --hostfile "$DISTJOB_HOSTFILE" "$@"
      fi
      ;;
  esac
  exec "$program" "$@"
}

"$@"
