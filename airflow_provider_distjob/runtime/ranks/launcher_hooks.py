"""Makes torchrun, ``accelerate launch`` and ``deepspeed`` run once on a node, and join the job's other nodes.

They are Python programs, so these hooks find them however they were started. A command in which none could be seen
beforehand is running once for each rank by then. The node's first copy goes on, and the others withdraw.
"""

from __future__ import annotations

import base64
import contextlib
import functools
import json
import os
import runpy
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from airflow_provider_distjob.frameworks.layout import LOOPBACK
from airflow_provider_distjob.frameworks.pytorch import NODE_VARIABLE
from airflow_provider_distjob.runtime.protocol import environment
from airflow_provider_distjob.runtime.protocol.exit_codes import signal_of
from airflow_provider_distjob.runtime.ranks import api, identity, import_hooks

_WITHDRAWAL_SECONDS = 60
_POLL_SECONDS = 0.1
_FOUND_LATE = (
    "[distjob] This launcher was found only when it started, so whatever came before it has run once per rank. "
    "To run that once per node, set processes_per_node=1 and give the launcher its count of processes."
)
_STANDALONE_ENDPOINT = "localhost:0"
_DEEPSPEED_DEFAULT_PORT = 29500
_VARIABLES_OF_A_RANK = ("RANK", "LOCAL_RANK", "ROLE_RANK", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE")
_DEEPSPEED_SWITCHES = ("module", "no_python", "no_local_rank", "bind_cores_to_rank")
_DEEPSPEED_OPTIONS = ("enable_each_rank_log", "bind_core_list")


class _Node(NamedTuple):
    """This node's place in the job."""

    nodes: int
    number: int
    processes: int
    master_address: str
    master_port: int


def install() -> None:
    if NODE_VARIABLE not in os.environ:
        return
    nodes, number, processes, address, port = os.environ[NODE_VARIABLE].split(" ")
    node = _Node(int(nodes), int(number), int(processes), address, int(port))
    for module, function, hook in (
        ("torch.distributed.launcher.api", "launch_agent", _torchrun),
        ("accelerate.utils.launch", "prepare_multi_gpu_env", _accelerate),
        ("accelerate.utils.launch", "prepare_deepspeed_cmd_env", _accelerate),
        ("accelerate.utils.launch", "prepare_simple_launcher_cmd_env", _accelerate_without_torchrun),
        ("deepspeed.launcher.runner", "main", _deepspeed),
    ):
        import_hooks.intercept(module, function, functools.partial(hook, node))


def _torchrun(node: _Node, launch_agent: Callable[..., Any], config: Any, *args: Any, **kwargs: Any) -> Any:
    """torchrun reads the rendezvous from the ``PET_`` variables. Other launchers, and Accelerate, end up here too."""
    has_own_port = not config.rdzv_endpoint.endswith(f":{node.master_port}")
    is_on_its_own = config.rdzv_endpoint == _STANDALONE_ENDPOINT or (config.max_nodes == 1 and has_own_port)
    if is_on_its_own and config.nproc_per_node < node.processes and os.environ.get(environment.RANK):
        # It is not meant for the whole node, but is this rank's own work.
        config.min_nodes = config.max_nodes = 1
        config.rdzv_configs["rank"] = 0
        return launch_agent(config, *args, **kwargs)
    if config.min_nodes > node.nodes:
        sys.exit(
            f"[distjob] torchrun would wait for {config.min_nodes} nodes, and the job has {node.nodes}. "
            "Remove --nnodes, or give it $NNODES."
        )
    if config.max_nodes == node.nodes > 1:
        # A script that was written for one machine, or for one process on each, has its own values for these.
        config.rdzv_configs["rank"] = node.number
        if config.rdzv_endpoint.partition(":")[0] in ("", "localhost", LOOPBACK):
            config.rdzv_endpoint = f"{node.master_address}:{node.master_port}"
            config.rdzv_backend, config.run_id = "static", identity.job_variable(environment.JOB_ID)
    with _taking_over_the_node():
        return launch_agent(config, *args, **kwargs)


def _accelerate(node: _Node, prepare: Callable[[Any], Any], args: Any) -> Any:
    _place_accelerate(node, args)
    return prepare(args)


def _accelerate_without_torchrun(node: _Node, prepare: Callable[[Any], Any], args: Any) -> Any:
    """With CPUs, or one GPU on each machine, Accelerate would start a single process that knows no rank."""
    if getattr(args, "mpirun_hostfile", None) or not _place_accelerate(node, args) or args.num_processes == 1:
        return prepare(args)
    command, env = prepare(args)
    os.environ.update(env)
    flags = [f"--nnodes={args.num_machines}", f"--node_rank={args.machine_rank}", "--no_python"]
    flags += [f"--nproc_per_node={args.num_processes // args.num_machines}", f"--master_port={args.main_process_port}"]
    sys.argv[1:] = [*flags, *command]
    runpy.run_module("torch.distributed.run", run_name="__main__")
    sys.exit()


def _place_accelerate(node: _Node, args: Any) -> bool:
    """Put the job's layout in place of what a config file says. Returns False if this is no launch for the node."""
    flags = getattr(args, "nondefault", ())
    if "num_processes" in flags and args.num_processes == 1:
        return False
    _withdraw_unless_first()
    api.send("launching")
    os.environ[environment.RANK] = identity.UNSETTLED
    configured = args.num_machines, args.num_processes
    if "num_machines" not in flags:
        has_own_count = "num_processes" in flags or (node.processes == 1 and args.num_machines == node.nodes)
        args.num_processes = args.num_processes if has_own_count else node.nodes * node.processes
        args.num_machines = node.nodes
    elif "num_processes" not in flags and (node.processes > 1 or args.num_processes % args.num_machines):
        args.num_processes = args.num_machines * node.processes
    if (args.num_machines, args.num_processes) != configured and node.number == 0:
        print(f"[distjob] Accelerate takes the job's {args.num_processes} processes on {args.num_machines} node(s).")
    if args.num_processes % args.num_machines:
        sys.exit(
            f"[distjob] accelerate's --num_processes={args.num_processes} counts the processes of all "
            f"{args.num_machines} nodes, so it must be a multiple of that. Remove it, and set processes_per_node."
        )
    is_alone = args.num_machines == 1
    args.machine_rank = 0 if is_alone else node.number
    args.main_process_ip = node.master_address
    # Launches that run side by side on one machine each need the port that they were given.
    if not (is_alone and "main_process_port" in flags):
        args.main_process_port = node.master_port
    args.rdzv_backend, args.same_network, args.deepspeed_multinode_launcher = "static", True, "standard"
    if is_alone and node.nodes > 1:
        os.environ.update(PET_NNODES="1", PET_NODE_RANK="0", PET_STANDALONE="1")
    # Accelerate forms a group of CPU processes only when it is told to.
    if args.num_processes > 1 and not _has_accelerator():
        os.environ["ACCELERATE_USE_CPU"], args.use_cpu = "true", True
    return True


def _has_accelerator() -> bool:
    torch = sys.modules["torch"]
    devices = getattr(torch, "accelerator", torch.cuda)  # New in PyTorch 2.6.
    return devices.is_available() or "torch_xla" in sys.modules


def _deepspeed(node: _Node, main: Callable[..., Any], args: list[str] | None = None) -> Any:
    """Start DeepSpeed's launcher for one node, as its runner would over ssh."""
    runner = sys.modules["deepspeed.launcher.runner"]
    options = runner.parse_args(args)
    with _taking_over_the_node():
        if os.path.isfile(options.hostfile) or options.autotuning:
            return main(args)
        devices = _deepspeed_devices(node, options, runner)
        world = json.dumps({f"node-{number}": devices for number in range(node.nodes)})
        has_own_port = node.nodes == 1 and options.master_port != _DEEPSPEED_DEFAULT_PORT
        sys.argv[1:] = [
            f"--world_info={base64.urlsafe_b64encode(world.encode()).decode()}",
            f"--node_rank={node.number}",
            f"--master_addr={node.master_address}",
            f"--master_port={options.master_port if has_own_port else node.master_port}",
            *(f"--{name}" for name in _DEEPSPEED_SWITCHES if getattr(options, name, False)),
            *(f"--{name}={getattr(options, name)}" for name in _DEEPSPEED_OPTIONS if vars(options).get(name)),
            options.user_script,
            *options.user_args,
        ]
        os.environ.update(LOCAL_WORLD_SIZE=str(len(devices)))
        runpy.run_module("deepspeed.launcher.launch", run_name="__main__")
    return None


def _deepspeed_devices(node: _Node, options: Any, runner: Any) -> list[str]:
    """Slots are counted among the job's own GPUs. DeepSpeed would count from the machine's first."""
    visible = [device for device in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if device]
    if options.num_gpus > 0:
        slots = list(range(options.num_gpus))
    elif options.include or options.exclude:
        hosts = {"localhost": max(len(visible), node.processes, runner.get_accelerator().device_count())}
        slots = runner.parse_inclusion_exclusion(hosts, options.include, options.exclude)["localhost"]
    else:
        is_one_process = node.nodes * node.processes == 1
        slots = list(range(runner.get_accelerator().device_count() if is_one_process else node.processes))
    return [visible[slot] if slot < len(visible) else str(slot) for slot in slots]


def _withdraw_unless_first() -> None:
    if api.local_rank() > 0 and NODE_VARIABLE in os.environ:
        if api.local_rank() == 1:
            print(_FOUND_LATE, file=sys.stderr, flush=True)
        # The node agent ends this copy of the command, so that what follows the launcher in it runs only once.
        api.send("withdrawn")
        time.sleep(_WITHDRAWAL_SECONDS)
        sys.exit()


@contextlib.contextmanager
def _taking_over_the_node() -> Iterator[None]:
    _withdraw_unless_first()
    api.send("launching")
    before = dict(os.environ)
    for name in (*_VARIABLES_OF_A_RANK, environment.INSIDE_RANK, NODE_VARIABLE):
        os.environ.pop(name, None)
    os.environ[environment.RANK] = identity.UNSETTLED
    try:
        with _reporting_failed_ranks():
            yield
    finally:
        os.environ.update(before)


@contextlib.contextmanager
def _reporting_failed_ranks() -> Iterator[None]:
    """Only the launcher can see the exit code of a rank, and a rank that is killed cannot report anything itself.

    A thread waits for each rank, because a launcher polls them only now and then, and may exit at the first failure
    that it finds, which need not be the first that happened.
    """
    popen: Any = subprocess.Popen
    start = popen.__init__
    waiters: dict[str, tuple[Any, threading.Thread]] = {}

    def finish_reports() -> None:
        for process, thread in waiters.values():
            if process.returncode is not None:
                thread.join()
        waiters.clear()

    def start_and_watch(process: Any, *args: Any, **kwargs: Any) -> None:
        env = kwargs.get("env") or {}
        if env.get("LOCAL_RANK") in waiters:
            # With --max-restarts all ranks start again, and the failure before that no longer counts.
            finish_reports()
            api.send("halted")
        start(process, *args, **kwargs)
        if {"RANK", "LOCAL_RANK"} <= env.keys():
            thread = threading.Thread(target=_report_failure, args=(process, int(env["RANK"])), daemon=True)
            thread.start()
            waiters[env["LOCAL_RANK"]] = process, thread

    popen.__init__ = start_and_watch
    try:
        yield
    finally:
        popen.__init__ = start
        finish_reports()


def _report_failure(process: subprocess.Popen[bytes], rank: int) -> None:
    code = _wait_without_reaping(process)
    # SIGTERM is how a launcher stops the other ranks.
    if code and signal_of(code) != signal.SIGTERM:
        api.send("rank_failed", rank=rank, code=code)


def _wait_without_reaping(process: subprocess.Popen[bytes]) -> int:
    """torchrun fails if it signals a rank that another thread has just reaped."""
    # The launcher may reap the rank first, and on macOS there is no waitid before Python 3.13.
    with contextlib.suppress(ChildProcessError):
        if hasattr(os, "waitid") and (ended := os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)):
            return ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status
    while process.returncode is None:
        time.sleep(_POLL_SECONDS)
    return process.returncode
