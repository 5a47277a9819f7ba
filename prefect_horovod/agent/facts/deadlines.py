"""Runs several look-ups at once, and gives up on those that a dead mount or driver holds."""

import threading
import time
from typing import Any, Callable, Dict, Mapping, Tuple


def within(seconds: float, work: Mapping[str, Callable[[], Any]]) -> Tuple[Dict[str, Any], Dict[str, str]]:
    """What each look-up returned, and for the rest, why there is nothing."""
    ended: Dict[str, Any] = {}

    def carry_out(name: str) -> None:
        try:
            ended[name] = work[name]()
        except Exception as error:
            ended[name] = error

    threads = [threading.Thread(target=carry_out, args=(name,), daemon=True) for name in work]
    for thread in threads:
        thread.start()
    until = time.monotonic() + seconds
    for thread in threads:
        thread.join(max(0, until - time.monotonic()))
    outcomes = {name: ended.get(name, TimeoutError(f"no answer in {seconds:g} s")) for name in work}
    failed = {name: str(outcome) for name, outcome in outcomes.items() if isinstance(outcome, Exception)}
    return {name: outcome for name, outcome in outcomes.items() if name not in failed}, failed
