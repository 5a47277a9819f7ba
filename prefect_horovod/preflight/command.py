"""What a job's command says of the Python and the script that it runs."""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

_PYTHON = re.compile(r"python[\d.]*")
# These run the rest of their arguments in the same environment, unlike `conda run` or a container.
_PREFIXES = ("env", "nice", "numactl", "stdbuf", "taskset", "time")
_SHELLS = ("bash", "dash", "sh", "zsh")


class Command(NamedTuple):
    program: str
    python: str | None = None
    script: str | None = None
    module: str | None = None


def read_command(command: Sequence[str]) -> Command:
    program, *arguments = command
    name = os.path.basename(program)
    if name in _SHELLS:
        options = [word for word in arguments[:1] if word.startswith(("-", "+"))]
        return Command(program, script=arguments[0] if arguments and not options else None)
    words = list(command)
    if name in _PREFIXES:
        while words and not _is_python(words[0]):
            if words.pop(0).startswith(("PATH=", "PYTHON", "LD_", "-C", "--chdir", "-i")):
                return Command(program)
    if not words or not _is_python(words[0]):
        return Command(program)
    return Command(program, words[0], *_target(words[1:]))


def _is_python(word: str) -> bool:
    return bool(_PYTHON.fullmatch(os.path.basename(word)))


def _target(arguments: list[str]) -> tuple[str | None, str | None]:
    """The script or the module, by Python's own rules for its options."""
    rest = iter(arguments)
    for word in rest:
        if word == "--":
            return next(rest, None), None
        if not word.startswith("-"):
            return word, None
        if option := re.fullmatch(r"-[a-zA-Z]*?([cmWX])(.*)|--check-hash-based-pycs", word, re.DOTALL):
            value = option[2] or next(rest, None)
            if option[1] in ("c", "m"):
                return None, value if option[1] == "m" else None
        elif word == "-":
            break
    return None, None
