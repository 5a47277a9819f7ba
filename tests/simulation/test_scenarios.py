"""Schedules that are rare, or once broke an invariant, written out so that they outlast the seeds."""

import pytest
from simulation.runner import play
from simulation.schedule import Fault, Schedule
from simulation.training import Script


def endings(*faults, **settings):
    """The status of each verdict, with the cause of each of its attempts."""
    run = play(Schedule(faults=faults, **settings))
    assert not run.violation, run.trace()
    return [
        (result.status, *(attempt.cause.category for attempt in result.attempts if attempt.cause))
        for result in run.results
    ]


@pytest.mark.parametrize("awaits", range(12))
def test_a_launcher_that_was_stopped_blames_no_host_for_the_time(awaits):
    stopped = Fault("launcher_sleeps", "SurveyHost", count=2, seconds=31, choice=2 * awaits)
    assert endings(stopped) == [("succeeded",)]


@pytest.mark.parametrize("apart", [0, 0.01, 0.03, 0.3])
@pytest.mark.parametrize("seed", range(5))
def test_of_launchers_that_start_together_one_sees_the_job_through(seed, apart):
    second, third = Fault("second_launcher"), Fault("second_launcher", None, delay=apart)
    assert endings(second, third, seed=seed) == [("succeeded",)]


def test_a_launcher_outranks_one_of_the_same_second_on_hosts_that_it_could_not_ask():
    second = Fault("second_launcher", "StartProcess")
    assert endings(second, Fault("launcher_offline", None, seconds=3)) == [("succeeded",)]


def test_a_daemon_that_fails_because_the_first_hosts_lease_has_ended_is_no_culprit():
    asleep = Fault("launcher_sleeps", "StartProcess", delay=0.045, seconds=60, choice=1)
    assert {endings(asleep, seed=seed)[0] for seed in range(10)} == {("failed", "timeout")}


@pytest.mark.parametrize("save_every", [None, 3])
@pytest.mark.parametrize("steps", [8, 40])
def test_a_launcher_without_the_folder_attaches_to_a_job_that_it_could_not_see_at_first(steps, save_every):
    lost = Fault("run_folder_lost", seconds=1), Fault("launcher_offline", None, delay=0.5, seconds=10)
    run = play(Schedule(faults=lost, script=Script(steps=steps, save_every=save_every), retries=2))
    assert not run.violation, run.trace()
    assert (len(run.world.launches), run.results[-1].status) == (1, "succeeded")


def test_a_launcher_that_waited_for_the_folder_resumes_from_what_was_saved_meanwhile():
    """It moves to the spares, and knows nothing of the ranks that run on until their lease ends."""
    down = [Fault("sshd_down", None, host=host, seconds=300) for host in (0, 1)]
    faults = Fault("run_folder_lost", seconds=1), *down
    assert endings(*faults, script=Script(steps=30), spares=2, lease=14) == [("succeeded", "ssh")]


def test_a_host_that_fell_silent_before_the_first_step_may_be_the_one_that_logs():
    script = Script(steps=20, save_every=15, quiet_spell=(16, 6))
    down = Fault("sshd_down", "StartProcess", count=2, delay=0.2, seconds=35)
    assert endings(down, script=script) == [("succeeded",)]


def test_the_logs_of_another_run_with_the_same_key_are_not_mixed_into_ours():
    """While one launcher sleeps, its job ends and is started anew elsewhere. A stop then finds that run."""
    faults = (
        Fault("launcher_sleeps", count=4, seconds=200),
        Fault("stop_by_folder", None),
        Fault("second_launcher", None, choice=1),
        Fault("crash", None, delay=1),
        Fault("second_launcher", "ReleaseJob", count=2, choice=1),
    )
    assert endings(*faults, script=Script(steps=70), retries=0)[-1] == ("cancelled", "cancelled")


@pytest.mark.parametrize("request_name", ["ClaimJob", "PrepareEnvironment", "SurveyHost"])
def test_a_connection_that_drops_before_the_launch_costs_no_attempt(request_name):
    dropped = Fault("lost_answer", request_name, host=1, choice=0)
    assert endings(dropped, script=Script(save_every=None)) == [("succeeded",)]


def test_a_claim_that_is_deleted_at_once_is_made_again():
    second = Fault("second_launcher", "last_step")
    script = Script(save_seconds=6, steps=3)
    cleaned = Fault("host_files_lost", "ClaimJob", count=4, host=1)
    for seed in range(4):
        run = play(Schedule(seed, (second, cleaned), script, launcher="direct"))
        assert not run.violation, run.trace()
        assert run.results[-1].attempts[-1].unconfirmed_hosts == []


@pytest.mark.parametrize("launcher", ["mpi", "direct"])
def test_a_job_outlives_its_launcher_for_its_lease_and_no_longer(launcher):
    settings = {"launcher": launcher, "script": Script(steps=60), "lease": 30}
    assert endings(Fault("launcher_dies", seconds=25), **settings) == [("succeeded",)]
    assert endings(Fault("launcher_dies", seconds=40), **settings) == [("failed", "timeout")]


def test_a_run_that_finds_too_few_hosts_first_looks_whether_the_job_had_finished():
    lost = Fault("cut_off", "finish", seconds=200), Fault("reboot", None, delay=1, host=1, seconds=200)
    assert endings(*lost, launcher="direct", spares=1) == [("succeeded",)]


def test_no_hang_is_declared_on_news_from_before_the_limit():
    offline = Fault("launcher_offline", count=2, delay=6.4, seconds=4)
    assert endings(offline, script=Script(quiet_spell=(3, 6.5)), host_timeout=20) == [("succeeded",)]


@pytest.mark.parametrize("seconds", [5, 5.5, 6, 6.5, 7, 8, 9])
def test_a_launcher_that_wakes_looks_at_the_checkpoint_folder_before_it_declares_a_hang(seconds):
    script = Script(save_seconds=16, is_seen_saving=False)
    asleep = Fault("launcher_sleeps", "save", delay=2, seconds=seconds)
    assert endings(asleep, script=script) == [("succeeded",)]
