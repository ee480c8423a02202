"""PyTorch: one role of workers that meet at worker 0."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
from collections.abc import Mapping, Sequence

from airflow_provider_distjob.frameworks.base import Address, Process, Replica, RoleShape

_TORCHRUN_SWITCHES = {"standalone", "m", "module", "no-python", "run-path"}
_SHELL_PREFIXES = {"exec", "env", "time", "then", "else", "do", "{"}
_BREAKS = ";&|\n"


def check(roles: Sequence[RoleShape]) -> list[str]:
    (role,) = roles
    flags = _torchrun_flags(role.argv) or {}
    problems = []
    if role.replicas > 1:
        for flag in sorted({"standalone", "node-rank"} & flags.keys()):
            # A shell variable can differ from node to node.
            if "$" not in flags[flag]:
                problems.append(
                    f"command: torchrun's --{flag} keeps the {role.replicas} nodes from finding each other. "
                    "Remove it: the rendezvous is set for you."
                )
    if flags.get("nnodes", "").isdecimal() and int(flags["nnodes"]) != role.replicas:
        problems.append(
            f"command: torchrun's --nnodes={flags['nnodes']} differs from the job's {role.replicas} node(s). "
            "Remove the flag and set num_nodes."
        )
    return problems


def ranks(replica: Replica) -> Sequence[int]:
    flags = _torchrun_flags(replica.role.argv) or {}
    processes = flags.get("nproc-per-node", str(replica.role.processes))
    if not processes.isdecimal() or flags.get("rdzv-backend", "static") != "static":
        return ()
    first = replica.number * int(processes)
    return range(first, first + int(processes))


def wire(replica: Replica, addresses: Mapping[str, Sequence[Address]]) -> list[Process]:
    role = replica.role
    master = addresses[role.name][0]
    meeting = {
        "MASTER_ADDR": master.host,
        "MASTER_PORT": str(master.port),
        "NNODES": str(role.replicas),
        "NODE_RANK": str(replica.number),
        "NPROC_PER_NODE": str(role.processes),
    }
    node_env = {
        **meeting,
        # torchrun takes the defaults of its flags from these.
        **{f"PET_{name}": value for name, value in meeting.items()},
        "WORLD_SIZE": str(role.replicas * role.processes),
        "LOCAL_WORLD_SIZE": str(role.processes),
        "GROUP_RANK": str(replica.number),
    }
    if _torchrun_flags(role.argv) is not None:
        return [Process(role.argv, node_env, rank=None)]
    return [
        Process(role.argv, {**node_env, "RANK": str(rank), "LOCAL_RANK": str(local_rank)}, rank)
        for local_rank, rank in enumerate(ranks(replica))
    ]


def _torchrun_flags(argv: Sequence[str]) -> dict[str, str] | None:
    """The flags given to torchrun, or None if the command does not run torchrun."""
    is_script = len(argv) == 3 and argv[1] == "-c" and argv[0].endswith("sh")
    for words in _commands_of(argv[2]) if is_script else [list(argv)]:
        while words and (words[0] in _SHELL_PREFIXES or re.match(r"\w+=", words[0])):
            del words[0]
        if words and os.path.basename(words[0]) == "torchrun":
            return _flags(words[1:])
        if words[1:3] in (["-m", "torch.distributed.run"], ["-m", "torch.distributed.launch"]):
            return _flags(words[3:])
    return None


def _commands_of(script: str) -> list[list[str]]:
    """The words of each simple command in shell text, as in ``cd src && torchrun train.py``."""
    lexer = shlex.shlex(
        re.sub(r"(?m)(^|\s)#.*$", "", script.replace("\\\n", "")), posix=True, punctuation_chars=_BREAKS
    )
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t\r", True, ""
    commands: list[list[str]] = [[]]
    with contextlib.suppress(ValueError):
        for word in lexer:
            if word and not word.strip(_BREAKS):
                commands.append([])
            else:
                commands[-1].append(word)
    return commands


def _flags(words: list[str]) -> dict[str, str]:
    flags: dict[str, str] = {}
    while words and words[0].startswith("-"):
        name, equals, value = words.pop(0).lstrip("-").partition("=")
        name = name.replace("_", "-")
        if not equals and name not in _TORCHRUN_SWITCHES and words and not words[0].startswith("-"):
            value = words.pop(0)
        flags[name] = value
    return flags
