"""The checkpoint folder, which all hosts share."""

from dataclasses import dataclass

from prefect_horovod.agent.protocol import AgentError, ErrorKind
from prefect_horovod.agent.runtime.marker import holds, succeeding
from prefect_horovod.agent.stored import Marker


@dataclass
class File:
    size: int
    written: float
    is_whole: bool


class SharedFolder:
    def __init__(self, clock):
        self.files = {}
        self.marker = None
        self.touched = 0.0
        self._clock = clock

    def write(self, name, size, is_whole):
        self.files[name] = File(size, self._clock.wall_time(), is_whole)

    def has_whole(self, names):
        return all(name in self.files and self.files[name].is_whole for name in names)

    def is_of(self, key):
        return self.marker is not None and self.marker.key == key

    def touch(self):
        self.touched = self._clock.wall_time()

    def amend(self, key, **changes):
        if self.is_of(key):
            self.marker = Marker(**vars(self.marker) | changes)
            self.touch()

    def hold(self, key, label, pattern, given_up):
        now, last = self._clock.wall_time(), self.marker
        if last and holds(last, now - self.touched, key, given_up):
            if last.key != key:
                raise AgentError(ErrorKind.BUSY, f"{last.label} (job {last.key})")
            raise AgentError(ErrorKind.HELD, "an earlier launch of this job, on hosts that we don't reach")
        self.marker = succeeding(
            last, Marker(key=key, label=label, live=True, pattern=pattern), now, given_up
        )
        self.touch()

    def release(self, key, launches):
        if self.marker and self.marker.launch in (None, *launches):
            self.amend(key, live=False)
