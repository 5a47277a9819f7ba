"""Plain text that several parts share: bounded lines, counts, durations, ranks, signals and pasted keys."""

import re
from collections.abc import Sequence

from prefect_horovod.model.folding import fold_hosts, fold_numbers

MOST_LINES = 40
LINE_CHARS = 400
_UNPRINTABLE = re.compile(
    r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)
_LINE_END = r"(?:\s|\\[rn])"
_PRIVATE_KEY = re.compile(
    rf"(-----BEGIN [A-Z ]+-----)(?:{_LINE_END}*(Proc-Type: 4,ENCRYPTED){_LINE_END}*"
    rf"(DEK-Info: (?:DES[\w-]*,[0-9A-F]{{16}}|[\w-]+,(?:[0-9A-F]{{16}}){{1,2}})))?"
    rf"((?:[\w+/=]|{_LINE_END})+)(-----END [A-Z ]+-----)"
)
_SIGNALS = "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD CONT STOP"
_SIGNAL_NAMES = {n: f"SIG{name}" for n, name in enumerate(_SIGNALS.split(), 1)} | {
    24: "SIGXCPU",
    25: "SIGXFSZ",
}
SIGNAL_DESCRIPTIONS = {
    "segmentation fault": "SIGSEGV",
    "bus error": "SIGBUS",
    "illegal instruction": "SIGILL",
    "floating point exception": "SIGFPE",
    "aborted": "SIGABRT",
    "killed": "SIGKILL",
    "terminated": "SIGTERM",
}


def clip(text: str, length: int = LINE_CHARS) -> str:
    """The text on one line of at most `length` characters, without control characters."""
    text = re.sub(r"\s", " ", _UNPRINTABLE.sub("", text[: 4 * length])).rstrip()
    return text if len(text) <= length else text[: length - 3] + "..."


def who(ranks: Sequence[int], hosts: Sequence[str]) -> str:
    """`rank 3 on n2`, or as much of that as is known."""
    where = f" on {clip(fold_hosts(hosts), 80)}" if hosts else ""
    if not ranks:
        return f"a rank{where}"
    return f"{'ranks' if len(set(ranks)) > 1 else 'rank'} {clip(fold_numbers(ranks), 80)}{where}"


def counted(number: int, noun: str) -> str:
    """`1 line` or `1,200 lines`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    """`4.2 s`, `90 s`, `12 min`, `3 h 5 min` or `2 d 4 h`."""
    if seconds < 9.95:
        return f"{max(seconds, 0):.1f} s"
    minutes = round(seconds / 60)
    if seconds < 119.5:
        return f"{seconds:.0f} s"
    if minutes < 120:
        return f"{minutes} min"
    hours = round(minutes / 60)
    return f"{minutes // 60} h {minutes % 60} min" if hours < 48 else f"{hours // 24} d {hours % 24} h"


def signal_name(signal: str | int) -> str:
    """`SIGKILL` for 9, `Killed` or `SIGKILL`. The numbers are Linux's, whatever system reads the log."""
    text = str(signal)
    if text.isdigit():
        return _SIGNAL_NAMES.get(int(text), f"signal {text}")
    return SIGNAL_DESCRIPTIONS.get(text.lower(), text.upper())


def shell_signal(status: int | None) -> str | None:
    """The signal that a shell's exit status stands for: it exits with 128 + N for signal N."""
    return _SIGNAL_NAMES.get(status - 128) if status else None


def mend_pasted_key(text: str) -> str:
    """A private key with its line ends, which a one-line field drops, makes spaces of, or spells as \\n."""
    if not (found := _PRIVATE_KEY.search(text)):
        return text
    begin, *headers, body, end = found.groups()
    return "\n".join([begin, *([*headers, ""] if headers[0] else []), re.sub(_LINE_END, "", body), end, ""])
