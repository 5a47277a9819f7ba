"""A container's first process inherits every orphan, and must reap it."""

import os
import signal


def leave_init_behind() -> None:
    """As process 1, fork. Only the child returns; the parent passes on signals, and ends with it."""
    if os.getpid() != 1 or not (child := os.fork()):
        return
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda received, _: os.kill(child, received))
    while (ended := os.wait())[0] != child:
        continue
    status = os.waitstatus_to_exitcode(ended[1])
    os._exit(status if status >= 0 else 128 - status)
