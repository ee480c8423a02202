"""Looks for a launcher in the shell scripts that a command runs. They can be read only on the node."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterable

from airflow_provider_distjob.frameworks.commands import Command, commands_in_script
from airflow_provider_distjob.frameworks.torch_launchers import TorchLauncher

_MAX_SCRIPT_BYTES = 128 * 1024
_MAX_DEPTH = 4
_SHELL_SCRIPT = re.compile(rb"#!.*\b(ba|da|a|z|k)?sh\b")


def always_launches(commands: Iterable[Command], processes: int, folder: str = ".", depth: int = 0) -> bool:
    """True only if that is certain. A launcher that is missed here still takes over the node when it starts."""
    for command in (one for one in commands if one.always_runs):
        if launcher := TorchLauncher.of(command):
            # A standalone torchrun with fewer processes than the node has is one rank's own work.
            return "standalone" not in launcher.flags or (launcher.processes_per_node(1, processes) or 0) >= processes
        if command.program == "cd":
            folder = os.path.join(folder, *command.words[1:2])
        elif depth < _MAX_DEPTH and always_launches(_script_of(command, folder), processes, folder, depth + 1):
            return True
    return False


def _script_of(command: Command, folder: str) -> Iterable[Command]:
    operand, program = command.shell_operand, command.words[0]
    path = os.path.join(folder, operand[1] if operand else program if "/" in program else shutil.which(program) or "")
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return ()
    with open(path, "rb") as file:
        script = file.read(_MAX_SCRIPT_BYTES)
    return commands_in_script(os.fsdecode(script)) if operand or _SHELL_SCRIPT.match(script) else ()
