"""Finds, before a launch, what would have hung or failed it. Agents gather facts; each family judges them."""

from prefect_horovod.preflight.extra import Check
from prefect_horovod.preflight.report import Cache, OnProgress, Outcome, Passed, Report
from prefect_horovod.preflight.runner import Target, check_spare, recheck, run_preflight
from prefect_horovod.preflight.settings import Checks

__all__ = [
    "Cache",
    "Check",
    "Checks",
    "OnProgress",
    "Outcome",
    "Passed",
    "Report",
    "Target",
    "check_spare",
    "recheck",
    "run_preflight",
]
