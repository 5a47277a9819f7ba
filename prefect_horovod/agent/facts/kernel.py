"""What the kernel has recorded: out-of-memory kills and GPU errors."""

import os
import re
from typing import List, Optional

from ..runtime.files import read_bytes

_NOTEWORTHY = re.compile(r"Killed process|oom-kill|Out of memory|NVRM: Xid|fallen off the bus")


def log_since(moment: float) -> Optional[List[str]]:
    """Noteworthy lines since `moment` on the monotonic clock, or None if the log is closed to us."""
    try:
        descriptor = os.open("/dev/kmsg", os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return None
    lines = []
    try:
        for _ in range(200000):
            try:
                record = os.read(descriptor, 8192).decode("utf-8", "replace")
            except BrokenPipeError:  # Records were overwritten as we read.
                continue
            except BlockingIOError:
                break
            if not record:
                return None  # A container's stand-in for the device.
            header, _, text = record.partition(";")
            if int(header.split(",")[2]) >= moment * 1e6 and _NOTEWORTHY.search(text):
                lines.append(text.split("\n")[0])
    except (OSError, ValueError, IndexError):
        return None
    finally:
        os.close(descriptor)
    return lines[-50:]


def oom_kills() -> int:
    """The counter of our own cgroup, which the job's processes inherit."""
    for line in read_bytes("/proc/self/cgroup").decode().splitlines():
        _, controllers, group = line.split(":", 2)
        if "memory" in controllers.split(","):
            paths = [f"/sys/fs/cgroup/memory{at}/memory.oom_control" for at in (group, "")]
        elif not controllers:
            paths = [f"/sys/fs/cgroup{at}/memory.events" for at in (group, "")]
        else:
            continue
        for path in paths:  # A container sees its own group at the root.
            count = re.search(rb"^oom_kill (\d+)", read_bytes(path), re.MULTILINE)
            if count:
                return int(count.group(1))
    return 0
