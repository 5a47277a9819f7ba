"""Signals by Linux's numbers and the shell's words, whatever system reads the log."""

_NAMES = "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD CONT STOP"
_BY_NUMBER = {n: f"SIG{name}" for n, name in enumerate(_NAMES.split(), 1)} | {24: "SIGXCPU", 25: "SIGXFSZ"}

DESCRIPTIONS = {
    "segmentation fault": "SIGSEGV",
    "bus error": "SIGBUS",
    "illegal instruction": "SIGILL",
    "floating point exception": "SIGFPE",
    "aborted": "SIGABRT",
    "killed": "SIGKILL",
    "terminated": "SIGTERM",
}
FAULTS = ("SIGSEGV", "SIGBUS", "SIGILL", "SIGFPE", "SIGABRT", "SIGTRAP")
"""Those that a process brings on itself."""

CRASH_FIX = (
    "Rerun with PYTHONFAULTHANDLER=1 or core dumps on, to find the native code at fault, and check that the "
    "framework, Horovod and MPI were built for each other."
)
_KILL_FIX = (
    "Find out what sent the signal: a person, a scheduler or, for SIGKILL, the kernel's out-of-memory "
    "killer (see `dmesg -T` on the host). Then resume."
)
_FIXES = {
    "SIGBUS": "Check that /dev/shm isn't full, and that no memory-mapped file was changed or cut short.",
    "SIGILL": "Install builds of the framework and of Horovod that fit this host's processor.",
}


def signal_name(signal: str | int) -> str:
    """`SIGKILL` for 9, `Killed` or `SIGKILL`."""
    text = str(signal)
    if text.isdigit():
        return _BY_NUMBER.get(int(text), f"signal {text}")
    return DESCRIPTIONS.get(text.lower(), text.upper())


def shell_signal(status: int | None) -> str | None:
    """A shell exits with 128 + N when signal N kills its child."""
    return _BY_NUMBER.get(status - 128) if status else None


def signal_fix(signal: str) -> str:
    return _FIXES.get(signal, CRASH_FIX if signal in FAULTS else _KILL_FIX)
