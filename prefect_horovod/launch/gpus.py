"""Which of a host's GPUs the job may use."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

VISIBLE = "CUDA_VISIBLE_DEVICES"


@dataclass(frozen=True)
class GpuShare:
    count: int
    variables: dict[str, str] = field(default_factory=dict)
    """What holds the ranks to it."""


def gpu_share(present: int, visible: str | None, granted: Sequence[int] | None) -> GpuShare:
    """`visible` is the job's CUDA_VISIBLE_DEVICES, and `granted` the ids that Slurm gave it on this host."""
    chosen = None if visible is None else _devices(visible)
    # With no more GPUs in sight than were granted, a cgroup confines us, and the ids start anew at 0.
    if granted is None or present <= len(granted) or not all(map(str.isdecimal, chosen or [])):
        if chosen is None or not present:
            return GpuShare(present)
        return GpuShare(len(chosen) if "MIG-" in "".join(chosen) else min(present, len(chosen)))
    ids = list(granted) if chosen is None else [int(device) for device in chosen]
    if not set(ids) <= set(granted):
        ids = [granted[position] for position in ids if position < len(granted)]  # As under a cgroup.
    return GpuShare(len(ids), {VISIBLE: ",".join(map(str, ids)), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"})


def _devices(visible: str) -> list[str]:
    """CUDA reads up to the first entry that names no device."""
    devices = []
    for entry in visible.split(","):
        if not re.fullmatch(r"[0-9]+|(GPU|MIG)-\S+", entry.strip()):
            break
        devices.append(entry.strip())
    return devices
