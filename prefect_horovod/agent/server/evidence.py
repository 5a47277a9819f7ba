"""What this host can say of an attempt that is going wrong, before anything is stopped."""

import time
from typing import Any, Dict

from ..facts import kernel
from ..runtime.processes import look_up
from . import stacks
from .poll import watcher_of
from .session import Session


def gather(session: Session, key: str, number: int, tail_size: int, may_signal: bool) -> Dict[str, Any]:
    watcher = watcher_of(session, key, number)
    attempt = watcher.attempt
    if not attempt.plan:
        return {"report": watcher.report(), "now": time.monotonic()}
    taken = stacks.take(session, attempt, may_signal)
    report = watcher.report()
    for state in report["states"].values():
        for kind in ("raised", "exiting", "exiting_with"):
            if kind in state:
                state[kind] = dict(state[kind], alive=bool(look_up(state[kind]["pid"])))
    return {
        "report": report,
        "now": time.monotonic(),
        "stacks": taken,
        "tails": {
            name: attempt.log(name).tail(tail_size).decode("utf-8", "replace") for name in watcher.log_ends()
        },
        "kernel_log": None if watcher.restarted else kernel.log_since(attempt.plan["began"]),
        "oom_kills": max(0, kernel.oom_kills() - attempt.plan["oom_kills"]),
    }
