"""A job that exits with 0 short of its total steps is told as such, or resumed."""

import json

import pytest
from prefect import flow
from support.command_line import call, where
from support.rig import STEP_AND_LOSS

from prefect_horovod import Cluster, Job, Progress
from prefect_horovod.tasks import launch, provision_hosts


def up_to(total, **more):
    return Progress(pattern=STEP_AND_LOSS, total_steps=total, **more)


def run(rig, script, *options, status=0):
    saved = ["--checkpoint-dir", rig.shared / "saved", "--checkpoint-pattern", "model-{step}.pt"]
    options = [*saved, "--resume-args", "--load {path}", "--progress", STEP_AND_LOSS, *options]
    places = [*where(rig.box), "--workdir", "~", "--run-dir", rig.folder.path, "--no-preflight"]
    return call("run", *places, *options, "--", *rig.command(f"--save-every 5 {script}"), status=status)[0]


@pytest.mark.usefixtures("prefect_server")
def test_it_succeeds_with_a_warning_and_a_verdict_that_give_both_steps(rig):
    two = rig()
    assert "Succeeded, but stopped short, at step 18 of 1,000" in run(
        two, "--steps 18", "--total-steps", 1000
    )
    (warning,) = [event for event in two.folder.read_result().events if event.kind == "warning"]
    assert "step 18 of 1,000" in warning.message


@pytest.mark.usefixtures("prefect_server")
def test_until_done_resumes_it_at_no_cost_in_retries(rig):
    options = ["--total-steps", 25, "--until-done", "--retries", 0, "--json"]
    result = json.loads(run(rig(), "--steps 25 --leave-after 10 --log-every 5", *options))
    assert [attempt["resumed_from"] for attempt in result["attempts"]] == [None, 10, 20]
    assert (result["status"], result["stopped_short_at"]) == ("succeeded", None)


async def test_it_fails_as_unfinished_once_an_attempt_saves_nothing_newer(rig):
    two = rig()
    result = await two.fails(two.resumable("--steps 12", progress=up_to(100, until_done=True)), retries=5)
    assert [attempt.resumed_from for attempt in result.attempts] == [None, 10]
    assert (result.cause.category, "step 12 of 100" in result.cause.summary) == ("unfinished", True)


@pytest.mark.usefixtures("prefect_server")
def test_the_task_of_one_attempt_resumes_it_without_prefects_retries(rig):
    two = rig()
    job = two.resumable("--steps 10 --leave-after 5", progress=up_to(10, until_done=True))
    result = flow(lambda: launch(provision_hosts(Cluster(source="n1,n2", ssh=two.box.ssh)), job), name="f")()
    assert [attempt.last_step for attempt in result.attempts] == [5, 10]


async def test_the_stride_of_its_logging_is_allowed_for(rig, tmp_path):
    one = rig(1)
    # What the script logs, its total, and the step at which it is short, if it is.
    for number, (logged, total, short_at) in enumerate(
        [
            ("10 20 30", 39, None),
            ("10 20 30", 40, 30),
            ("0 10 20 30", 40, None),  # It counts from 0, so its last step is 39.
            ("0 1 2 3", 4, None),
            ("1 2 3", 4, 3),
            ("1 10 20 3 4", 20, None),  # An evaluation counts anew.
            ("", 40, None),
        ]
    ):
        script = f"for step in {logged}; do printf '\\rstep %s loss 1' $step; done"
        result = await one.run(
            Job(["sh", "-c", script], progress=up_to(total)), "n1", run_dir=tmp_path / str(number)
        )
        assert result.stopped_short_at == short_at, logged


def test_until_done_needs_the_total():
    assert (
        "--total-steps"
        in call("run", "-H", "localhost", "--progress", "(.)", "--until-done", "true", status=2)[1]
    )
