"""How the job ended, as every container reports it."""

from contextlib import suppress

from pydantic import ValidationError

from prefect_horovod.model.base import Record, first_problem
from prefect_horovod.model.cause import Cause
from prefect_horovod.model.errors import BadInput, Failure
from prefect_horovod.sagemaker.container import base_folder

CANCELLED = 130


class Verdict(Record):
    """A container's exit status, and the reason that SageMaker shows."""

    status: int = 0
    reason: str = ""

    @classmethod
    def of(cls, error: BaseException) -> "Verdict":
        if isinstance(error, Failure):
            return cls(
                status=CANCELLED if error.cause.category == "cancelled" else 1,
                reason=_failure_text(error.cause),
            )
        if isinstance(error, ValidationError):
            return cls(status=2, reason=first_problem(error))
        if isinstance(error, BadInput):
            return cls(status=2, reason=str(error))
        return cls(status=1, reason=f"prefect-horovod failed: {error!r}")

    def write(self) -> None:
        """Write the success or failure file. All write the same: SageMaker shows the first to end."""
        file = base_folder() / "output" / ("failure" if self.status else "success")
        with suppress(OSError):
            # A script may have left its own words there.
            earlier = file.read_text("utf-8", "replace") if self.status and file.exists() else ""
            if self.reason not in earlier or not earlier:
                file.write_text("\n".join(filter(None, [self.reason, earlier])), "utf-8", "replace")


STOPPED = Verdict(status=CANCELLED, reason="cancelled: The container was told to stop.")


def _failure_text(cause: Cause) -> str:
    """SageMaker shows 1,024 characters, so the cause and the fix come before the evidence."""
    return "\n".join([str(cause)[:600], f"What to do: {cause.fix}", *cause.evidence])
