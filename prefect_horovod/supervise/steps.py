"""Reads steps and losses from output with the user's pattern, in a bounded share of the launcher's time."""

import math
import re
import time
from contextlib import suppress
from typing import NamedTuple

from prefect_horovod.model.patterns import UserPattern

_TIME_SHARE, _MOST_SECONDS_AT_ONCE, _LEAST_SECONDS = 0.3, 0.3, 0.01
_WORDING_WINDOW, _WORDING_LETTERS = 80, 24
_NOT_A_LETTER = re.compile("[^A-Za-z]+")


class LoggedStep(NamedTuple):
    step: int
    loss: float | None
    wording: str
    """The last letters before it on its line. Numbers and a bar's blocks change with the step."""


class StepReader:
    def __init__(self, pattern: str) -> None:
        self.is_too_slow = False
        self._pattern = UserPattern(pattern, multiline=True)
        self._step_group: str | int = "step" if "step" in self._pattern.groups else 1
        self._seconds, self._counted_at = _MOST_SECONDS_AT_ONCE, time.monotonic()

    def read(self, text: str) -> tuple[list[LoggedStep], bool]:
        """The steps, and whether there was time to read all of the text."""
        began, found = time.monotonic(), []
        self._seconds = min(_MOST_SECONDS_AT_ONCE, self._seconds + (began - self._counted_at) * _TIME_SHARE)
        self._counted_at = began
        if self.is_too_slow and self._seconds < _LEAST_SECONDS:
            return [], False
        try:
            for match in self._pattern.matches(
                text, self._seconds if self.is_too_slow else _MOST_SECONDS_AT_ONCE
            ):
                step = _number(match[self._step_group])
                if step is not None and math.isfinite(step):
                    loss = _number(match["loss"]) if "loss" in self._pattern.groups else None
                    start = match.start(self._step_group)
                    before = text[max(0, start - _WORDING_WINDOW) : start].rpartition("\n")[2]
                    found.append(
                        LoggedStep(int(step), loss, _NOT_A_LETTER.sub("", before)[-_WORDING_LETTERS:])
                    )
        except TimeoutError:
            self.is_too_slow = True
            return found, False
        finally:
            self._seconds = max(0, self._seconds - (time.monotonic() - began))
        return found, True


def _number(text: str | None) -> float | None:
    with suppress(ValueError):
        return float((text or "").replace(",", ""))
    return None
