"""Finds, before a launch, what would have hung or failed it. Agents gather facts; each family judges them."""

from prefect_horovod.preflight.report import Cache, OnProgress, Outcome, Passed, Report
from prefect_horovod.preflight.runner import check_spare, recheck, run_preflight
from prefect_horovod.preflight.settings import Check, Checks

__all__ = [
    "Cache",
    "Check",
    "Checks",
    "OnProgress",
    "Outcome",
    "Passed",
    "Report",
    "check_spare",
    "recheck",
    "run_preflight",
]
