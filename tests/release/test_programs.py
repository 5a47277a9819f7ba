"""A program that was written for the release keeps working."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.environments import built

pytestmark = pytest.mark.mpi_only

MODULES = [f"prefect_horovod{part}" for part in ("", ".tasks", ".hosts", ".testing", ".recover", ".cli")]


def compare(release, current, *modules, **options):
    """Fail for what the release offers and we lack, or offer differently. Returns what it offers."""
    with ThreadPoolExecutor() as threads:
        old, new = threads.map(
            lambda version: json.loads(version.run("interface.py", *modules, **options)), (release, current)
        )

    def is_kept(fact):
        if fact.endswith(" requires"):
            return fact in new and set(new[fact]) <= set(old[fact])
        return fact in new and new[fact] == old[fact]

    assert {fact: (old[fact], new.get(fact, "gone")) for fact in old if not is_kept(fact)} == {}
    return old


def test_its_names_arguments_fields_and_flags_are_all_here_with_the_same_defaults(release, current):
    offered = compare(release, current, *MODULES)
    samples = [
        "train(retries) default",
        "Job.grace default",
        "Rank.role may be culprit",
        "run --hang-timeout",
    ]
    assert {*samples, "Observer.event", "Report.ok", "SandboxHost.power_off"} <= set(offered)


@pytest.mark.slow
def test_so_are_the_arguments_of_its_operators(release, current):
    python = built("airflow") / "bin/python"
    offered = compare(release, current, "prefect_horovod.airflow.operators", python=python)
    assert "HorovodLaunchOperator(policy)" in offered


def test_its_flows_and_the_imports_in_its_manual_load(release, current):
    assert "run_command" in current.run("examples.py", release.source.parent).split()


async def test_a_program_with_its_import_paths_runs_a_job_and_catches_its_failure(current, rig):
    two = rig()
    assert {"started", "gave_up"} <= set(said := current.run_job(two, two.job("--fault raise:1:2")))
    assert said[-1] == "failed"
