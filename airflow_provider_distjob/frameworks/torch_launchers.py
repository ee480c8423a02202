"""Recognises the launchers that start the PyTorch ranks of one node: torchrun, Accelerate's and DeepSpeed's."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from airflow_provider_distjob.frameworks.commands import Command, commands_of

_MODULES = {
    "torch.distributed.run": "torchrun",
    "torch.distributed.launch": "torchrun",
    "accelerate.commands.launch": "accelerate-launch",
    "accelerate.commands.accelerate_cli": "accelerate",
}
_SWITCHES = {"standalone", "m", "module", "no-python", "run-path"}
_READS_RANK = re.compile(r"\$(\{[^}]*\b)?(LOCAL_)?RANK\b")


class _FlagNames(NamedTuple):
    nodes: str
    node_rank: str
    processes: str


_FLAG_NAMES = {
    "torchrun": _FlagNames("nnodes", "node-rank", "nproc-per-node"),
    "accelerate": _FlagNames("num-machines", "machine-rank", "num-processes"),
    "deepspeed": _FlagNames("num-nodes", "node-rank", "num-gpus"),
}


class TorchLauncher(NamedTuple):
    name: str
    flags: dict[str, str]
    """By name, with dashes for underscores."""
    command: Command

    @classmethod
    def of(cls, command: Command) -> TorchLauncher | None:
        program, arguments = command.program, command.words[1:]
        if "-m" in arguments and all(re.match(r"-|\w+(=|$)", word) for word in arguments[: arguments.index("-m")]):
            module, *rest = arguments[arguments.index("-m") + 1 :] or [""]
            program, arguments = (_MODULES[module], rest) if module in _MODULES else (program, arguments)
        if (program, arguments[:1]) == ("accelerate", ["launch"]):
            program, arguments = "accelerate-launch", arguments[1:]
        name = {"torchrun": program, "deepspeed": program, "accelerate-launch": "accelerate"}.get(program)
        flags = _flags(arguments)
        # Accelerate with one process only sets some variables, and people put it before the command of each rank.
        if name is None or flags.keys() & {"h", "help", "version"} or flags.get("num-processes") == "1":
            return None
        return cls(name, flags, command)

    @property
    def belongs_to_a_rank(self) -> bool:
        """True for ``CUDA_VISIBLE_DEVICES=$LOCAL_RANK accelerate launch a.py``, which every rank is meant to run."""
        # Scripts that were written for Kubeflow or Slurm give $RANK as the node's number.
        is_given_its_node = _FLAG_NAMES[self.name].node_rank in self.flags
        return self.name != "torchrun" and not is_given_its_node and bool(_READS_RANK.search(self.command.shell_text))

    def is_sure_to_start(self, processes: int) -> bool:
        """Whether it always runs, and as the launcher of a node with that many processes."""
        count = self.processes_per_node(1, processes)
        covers_the_node = "standalone" not in self.flags if count is None else count >= processes
        return self.command.always_runs and covers_the_node and not self.belongs_to_a_rank

    def processes_per_node(self, nodes: int, default: int) -> int | None:
        """None if it is known only when the launcher runs."""
        given = self.flags.get(_FLAG_NAMES[self.name].processes)
        if self.flags.keys() & {"include", "exclude", "i", "e"} or not (given is None or given.isdecimal()):
            return None
        return default if given is None else int(given) // (nodes if self.name == "accelerate" else 1)

    @property
    def numbers_ranks_by_node(self) -> bool:
        return self.name != "torchrun" or self.flags.get("rdzv-backend", "static") == "static"

    def problems(self, nodes: int, replicas: int, processes: int) -> list[str]:
        """What is wrong with its flags, in a role with that many replicas and processes."""
        names, flags, problems = _FLAG_NAMES[self.name], self.flags, []
        # A shell variable can differ from node to node, and so can the command of a role with one node.
        for flag in sorted({"standalone", names.node_rank} & flags.keys()):
            if "$" not in flags[flag] and (nodes if flag == "standalone" else replicas) > 1:
                problems.append(
                    f"{self._spelled(flag)} keeps the {nodes} nodes from finding each other. "
                    "Remove it: the rendezvous is set for you."
                )
        if flags.get(names.nodes, "").isdecimal() and int(flags[names.nodes]) != nodes:
            problems.append(
                f"{self._spelled(names.nodes)}={flags[names.nodes]} differs from the job's {nodes} node(s). "
                "Remove the flag and set num_nodes."
            )
        total = flags.get("num-processes", "")
        if nodes > 1 and total.isdecimal() and (int(total) % nodes or processes not in (1, int(total) // nodes)):
            problems.append(
                f"{self._spelled(names.processes)}={total} counts the processes of all nodes, but the job has "
                f"{nodes} nodes of {processes}. Remove the flag and set processes_per_node."
            )
        return problems

    def _spelled(self, flag: str) -> str:
        return f"command: {self.name}'s --{flag if self.name == 'torchrun' else flag.replace('-', '_')}"


def find_launcher(argv: Sequence[str]) -> TorchLauncher | None:
    """The launcher for which a command runs once per node, if it has one."""
    for launcher in filter(None, map(TorchLauncher.of, commands_of(argv))):
        if launcher.name == "torchrun" or (launcher.command.always_runs and not launcher.belongs_to_a_rank):
            return launcher
    return None


def _flags(arguments: list[str]) -> dict[str, str]:
    flags, words = {}, list(arguments)
    while words and words[0].startswith("-"):
        name, equals, value = words.pop(0).lstrip("-").partition("=")
        name = name.replace("_", "-")
        if not equals and name not in _SWITCHES and words and not re.match(r"-|.*\.py$", words[0]):
            value = words.pop(0)
        flags[name] = value
    return flags
