"""Finds the programs that a command runs, without running it."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_BREAKS = ";&|()\n"
_SHELLS = ("sh", "bash", "dash", "ash", "zsh", "ksh")
_OPENING = ("if", "case", "for", "while", "until", "select", "{")
_CLOSING = ("fi", "esac", "done", "}")
_KEYWORDS = ("then", "else", "elif", "do", "!", "function")
_HERE_DOCUMENT = re.compile(r"(?ms)<<-?\s*['\"]?(\w+)['\"]?([^\n]*)\n.*?^\s*\1$")
# Programs that run the rest of their arguments, after options of their own.
_WRAPPER = re.compile(
    r"(exec|env|time|timeout|nice|ionice|nohup|setsid|stdbuf|taskset|numactl|sudo|nsys profile"
    r"|(uv|poetry|pdm|pipenv|hatch|pixi|conda|mamba|micromamba) run)( |$)"
)
# The options of "uv run" and the like whose value can be a launcher's name, as a package or a folder can.
_NAMING_OPTION = re.compile(r"-[nep]$|--(with|extra|group|package|name|environment|prefix|project|directory|cwd)$")
_ARITHMETIC = re.compile(r"\$\(\(([^()]*)\)\)")
_NO_PROGRAM = re.compile(r"-|\w+=|\d[\d.,-]*[smhd]?$")


class Command(NamedTuple):
    words: list[str]
    """The program and its arguments."""
    always_runs: bool = True
    """False in a branch, a loop or a function, and after something that may have ended the script successfully."""
    shell_text: str = ""
    """The whole of it, with wrappers and assignments, if a shell expands it."""

    @property
    def program(self) -> str:
        return os.path.basename(self.words[0])

    @property
    def shell_operand(self) -> tuple[bool, str] | None:
        """If this starts a shell: whether it is given text rather than a file, and that text or the file's path."""
        is_text, words = False, iter(self.words[1:])
        for word in words if self.program in (*_SHELLS, "source", ".") else ():
            if not word.startswith(("-", "+")):
                return is_text, word
            is_text = is_text or bool(re.fullmatch(r"-[a-zA-Z]*c[a-zA-Z]*", word))
            if re.fullmatch(r"[-+][a-zA-Z]*o", word):
                next(words, None)  # As in -o pipefail.
        return None


def commands_of(argv: Sequence[str]) -> Iterator[Command]:
    """Looks through wrappers such as ``timeout``, and into shell text such as ``cd src && torchrun a.py``."""
    for words in _unwrapped(list(argv)):
        is_text, text = Command(words).shell_operand or (False, "")
        yield from commands_in_script(text) if is_text else [Command(words)]


def commands_in_script(script: str) -> Iterator[Command]:
    depth, may_have_ended, previous = 0, False, ""
    for separator, words in _split(script):
        is_conditional = "||" in separator or ("&&" in separator and previous in ("[", "[[", "test"))
        previous, text = words[0], " ".join(words)
        while words and (words[0] in (*_OPENING, *_CLOSING, *_KEYWORDS) or re.match(r"\w+=", words[0])):
            keyword = words.pop(0)
            depth += (keyword in _OPENING) - (keyword in _CLOSING)
        always_runs = not (depth or is_conditional or may_have_ended)
        for command in commands_of(words):
            yield Command(command.words, always_runs and command.always_runs, command.shell_text or text)
        replaces_shell = words[:1] == ["exec"] and not re.match(r"\d*[<>]|$", "".join(words[1:2]))
        may_have_ended = may_have_ended or replaces_shell or words in (["exit"], ["exit", "0"])


def _unwrapped(words: list[str]) -> Iterator[list[str]]:
    """A word after one of a wrapper's options may be its value or the program, so there can be several readings."""
    wrapper = words and _WRAPPER.match(" ".join([os.path.basename(words[0]), *words[1:2]]))
    if not wrapper:
        yield from filter(None, [words])
        return
    for start in range(len(wrapper[1].split()), len(words)):
        before = words[start - 1]
        is_a_name = wrapper[1].endswith(" run") and _NAMING_OPTION.match(before)
        if not _NO_PROGRAM.match(words[start]) and not is_a_name:
            yield from _unwrapped(words[start:])
            if not before.startswith("-") or before == "--" or "=" in before:
                return


def _split(script: str) -> list[tuple[str, list[str]]]:
    """Each command's words, with the operator that comes before it."""
    script = _HERE_DOCUMENT.sub(r"\2", script).replace("\\\n", "")
    script = _ARITHMETIC.sub(lambda found: "${" + "".join(found[1].split()) + "}", script)  # Keep it one word.
    lexer = shlex.shlex(re.sub(r"(?m)(^|\s)#.*$", "", script), posix=True, punctuation_chars=_BREAKS)
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t\r", True, ""
    commands: list[tuple[str, list[str]]] = [("", [])]
    is_in_array = False
    with contextlib.suppress(ValueError):
        for word in lexer:
            words = commands[-1][1]
            if not word or word.strip(_BREAKS):
                words += [] if is_in_array else [word]
            else:
                # The words of ``names=(a b)`` are values, not a command.
                is_in_array = ")" not in word and (is_in_array or ("(" in word and "".join(words).endswith("=")))
                commands.append((word, []))
    return [command for command in commands if command[1]]
