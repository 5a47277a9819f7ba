"""The exceptions that users can catch."""

from prefect_horovod.model.cause import Cause
from prefect_horovod.model.result import Result


class HorovodError(Exception):
    """The root of this package's errors."""


class BadInput(HorovodError, ValueError):
    """A host list, a setting or a folder can't be used. The message is one line that says why."""


class Failure(HorovodError):
    """Something failed for a known cause. `result` is the run's record, where there is a run."""

    def __init__(self, cause: Cause, result: Result | None = None) -> None:
        super().__init__(cause, result)
        self.cause = cause
        self.result = result

    def __str__(self) -> str:
        return str(self.cause)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self)!r})"


class PreflightFailed(Failure):
    """The hosts aren't fit for the job, so it wasn't launched."""


class TrainingFailed(Failure):
    """An attempt failed. `retryable` says whether the policy would try again."""

    retryable: bool = False


class Superseded(HorovodError):
    """Another launcher has taken the job over. The job goes on, and this one leaves it alone."""
