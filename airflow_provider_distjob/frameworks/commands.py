"""Finds the programs that a command runs."""

import contextlib
import re
import shlex
from collections.abc import Iterator, Sequence

_SHELL_PREFIXES = {"exec", "env", "time", "then", "else", "do", "{"}
_BREAKS = ";&|\n"


def simple_commands(argv: Sequence[str]) -> Iterator[list[str]]:
    """Yields each command's words, from its program on. Shell text such as ``cd src && torchrun a.py`` has several."""
    is_script = len(argv) == 3 and re.fullmatch(r"-[a-z]*c", argv[1]) and argv[0].endswith("sh")
    commands = _split(argv[2]) if is_script else [list(argv)]
    for words in commands:
        while words and (words[0] in _SHELL_PREFIXES or re.match(r"\w+=", words[0])):
            del words[0]
        if words:
            yield words


def _split(script: str) -> list[list[str]]:
    without_comments = re.sub(r"(?m)(^|\s)#.*$", "", script.replace("\\\n", ""))
    lexer = shlex.shlex(without_comments, posix=True, punctuation_chars=_BREAKS)
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t\r", True, ""
    commands: list[list[str]] = [[]]
    with contextlib.suppress(ValueError):
        for word in lexer:
            if word and not word.strip(_BREAKS):
                commands.append([])
            else:
                commands[-1].append(word)
    return commands
