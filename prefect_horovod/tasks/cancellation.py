"""Tells a Cancel, which ends the job, from a worker's eviction, which leaves it running."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from uuid import UUID

import httpx
from prefect._internal.concurrency.cancellation import CancelledError as TimedOut
from prefect._internal.control_listener import get_intent
from prefect.client.orchestration import get_client
from prefect.context import FlowRunContext
from prefect.exceptions import PrefectException, TerminationSignal
from prefect.states import Cancelled

from prefect_horovod.artifacts.context import start_thread

_POLL_SECONDS = 3
_ASK_TIMEOUT = 3


class CancelWatch:
    """Watches for a Cancel. It polls, since after an API outage Prefect's own watcher may be gone."""

    def __init__(self, on_cancel: Callable[[], None]) -> None:
        context = FlowRunContext.get()
        flow_run = context.flow_run if context else None
        self._flow_run_id = flow_run.id if flow_run else None
        self._run_count = flow_run.run_count if flow_run else 0
        self._is_deployed = bool(flow_run and flow_run.deployment_id) or _has_a_runner()
        self._on_cancel = on_cancel
        self._closed = threading.Event()
        self.noticed = False
        if flow_run:
            start_thread(self._poll, "cancel-watch")

    def close(self) -> None:
        self._closed.set()

    def ends_the_job(self, interruption: BaseException) -> bool:
        """Whether to stop the job. Not for a fault of ours, nor for a SIGTERM of unknown reason."""
        if isinstance(interruption, TerminationSignal):
            return not self._is_deployed or self.noticed or get_intent() == "cancel" or self._ask_briefly()
        return isinstance(interruption, KeyboardInterrupt | SystemExit | TimedOut)

    def is_running_elsewhere(self) -> bool:
        """Whether this same flow run has been started again, on a worker that now owns its state."""
        return bool(_read_flow_run(self._flow_run_id).get("run_count", 0) > self._run_count)

    def confirm(self) -> None:
        """Mark the flow run as cancelled. No runner has sent a signal, so none will do this either."""
        if self._flow_run_id:
            with suppress(httpx.HTTPError, PrefectException), get_client(sync_client=True) as client:
                client.set_flow_run_state(self._flow_run_id, Cancelled(message="The job was stopped."))

    def _poll(self) -> None:
        seen_before = False
        while not self._closed.wait(_POLL_SECONDS):
            seen = _is_cancelled(self._flow_run_id)
            # A runner that is well has had its turn by the second look.
            if seen and seen_before and not self._closed.is_set():
                self.noticed = True
                return self._on_cancel()
            seen_before = seen

    def _ask_briefly(self) -> bool:
        answers: list[bool] = []
        start_thread(lambda: answers.append(_is_cancelled(self._flow_run_id)), "cancel-ask").join(
            _ASK_TIMEOUT
        )
        return any(answers)


def _has_a_runner() -> bool:
    """So that a subflow of a deployed run counts as deployed."""
    return "PREFECT__FLOW_RUN_ID" in os.environ


def _is_cancelled(flow_run_id: UUID | None) -> bool:
    return _read_flow_run(flow_run_id).get("state_type") in ("CANCELLING", "CANCELLED")


def _read_flow_run(flow_run_id: UUID | None) -> dict[str, Any]:
    with suppress(Exception), get_client(sync_client=True) as client:
        # Without the client's retries, whose back-off would outlast the outage.
        url = f"{str(client.api_url).rstrip('/')}/flow_runs/{flow_run_id}"
        request = client._client.build_request("GET", url, timeout=_ASK_TIMEOUT)
        return dict(httpx.Client.send(client._client, request).json())
    return {}
