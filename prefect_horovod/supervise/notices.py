"""Warnings of what hampers our view of an attempt, each given once. None of it ends the attempt."""

from collections.abc import Sequence

from prefect_horovod.model.disk_queue import DiskQueue
from prefect_horovod.model.events import Event, Observer
from prefect_horovod.model.folding import fold_hosts
from prefect_horovod.model.job import Job
from prefect_horovod.supervise.detector import is_pattern_in_doubt
from prefect_horovod.supervise.host_monitor import Feed
from prefect_horovod.supervise.progress import Pace

_LONG_UNHEARD_SECONDS = 10


class Notices:
    def __init__(
        self, feeds: Sequence[Feed], job: Job, pace: Pace, disk: DiskQueue, observer: Observer
    ) -> None:
        self._feeds, self._job, self._pace, self._disk, self._observer = feeds, job, pace, disk, observer
        self._said: set[object] = set()

    def warn(self, message: str, topic: object = None, hosts: Sequence[str] = ()) -> None:
        if (topic or message) not in self._said:
            self._said.add(topic or message)
            self._observer.event(Event(kind="warning", message=message, hosts=list(hosts)))

    def of_unheard_hosts(self, unheard: Sequence[Feed], now: float) -> None:
        limit = min(_LONG_UNHEARD_SECONDS, self._job.host_timeout)
        if silent := [feed for feed in unheard if now - feed.heard > limit]:
            who = f"No answer from {fold_hosts(feed.name for feed in silent)}."
            if len(silent) == len(self._feeds):
                who = "No host answers, so the fault may be on our side."
            self.warn(f"{who} We leave the job alone, and keep trying.", (silent[0].name, silent[0].heard))

    def of_disks_and_pattern(self) -> None:
        if error := self._disk.error:
            self.warn(f"The run folder can't be written ({error.strerror}), so logs will have gaps.", "full")
        if self._disk.is_stuck:
            self.warn(
                "The run folder's disk doesn't answer. The job goes on, and its logs wait on the hosts."
            )
        for feed in self._feeds:
            if any(state.dropped_until for state in feed.report.states.values()):
                message = f"The agent's disk on {feed.name} is full, so its logs will have gaps."
                self.warn(message, hosts=[feed.name])
        if self._pace.reader and self._pace.reader.is_too_slow:
            self.warn(
                "The progress pattern takes too long on some lines, so steps go unread, and such output "
                "counts as progress. Take repetitions within repetitions, such as (\\w+ ?)*, out of it."
            )
        elif is_pattern_in_doubt(self._job, self._pace):
            self._of_unmatched_output()

    def of_the_end(self) -> None:
        self.of_disks_and_pattern()
        if all(feed.is_finished for feed in self._feeds):
            self._of_unmatched_output()

    def _of_unmatched_output(self) -> None:
        if unmatched := self._pace.unmatched:
            self.warn(
                "Output has flowed, but nothing has matched the progress pattern. "
                f"Check the pattern against the last line: {unmatched.line.strip()[:200]}",
                "unmatched",
            )
