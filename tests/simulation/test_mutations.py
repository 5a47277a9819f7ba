"""A check that can't fail is worthless. So faults that we once had are put back, and each must be found."""

import pytest
from simulation.runner import play
from simulation.schedule import draw

from prefect_horovod.agent.runtime.marker import succeeding
from prefect_horovod.remote.session import HostSession
from prefect_horovod.run.diagnosis import LoadFailure
from prefect_horovod.supervise.checkpoint_monitor import CheckpointMonitor

SEEDS = range(3000)
MUTATIONS = []


def breaks(invariant, marks=()):
    return lambda fault: MUTATIONS.append(pytest.param(fault, invariant, id=fault.__name__, marks=marks))


@breaks("healthy job ended")
def files_in_the_checkpoint_folder_are_no_progress(patch):
    patch.setattr(CheckpointMonitor, "_count_as_progress", lambda *_: None)


@breaks("finished job relaunched")
def a_launcher_that_wakes_takes_an_empty_host_for_its_own(patch):
    claim = HostSession.claim

    async def claim_as_if_new(host, share):
        host.forget_claim()
        await claim(host, share)

    patch.setattr(HostSession, "claim", claim_as_if_new)


@breaks("two writers")
def a_launch_that_was_given_up_is_not_fenced(patch):
    def without_a_fence(*arguments):
        marker = succeeding(*arguments)
        marker.fenced = []
        return marker

    patch.setattr("simulation.storage.succeeding", without_a_fence)


@breaks("good checkpoint lost")
def any_failure_to_load_condemns_the_checkpoint(patch):
    async def condemn(load, cause):
        if cause.category == "checkpoint":
            load.attempts[-1].checkpoint_fault = "damaged"
        return cause

    patch.setattr(LoadFailure, "judge", condemn)


@breaks("good host blamed")
def any_error_of_cuda_quarantines_the_host(patch):
    patch.setattr("prefect_horovod.run.diagnosis.shows_broken_gpu", lambda *_: True)


@breaks("false record", pytest.mark.extended)
def ranks_whose_end_nobody_saw_have_failed(patch):
    patch.setattr("prefect_horovod.run.postmortem.may_have_finished", lambda *_: False)


@pytest.mark.parametrize(("mutation", "invariant"), MUTATIONS)
def test_the_simulation_finds_it(mutation, invariant, monkeypatch):
    mutation(monkeypatch)
    for seed in SEEDS:
        if (violation := play(draw(seed)).violation) and violation.invariant == invariant:
            break
    else:
        pytest.fail(f"no seed in {SEEDS} breaks the invariant")
    print(f"Seed {seed}: {violation}")
    monkeypatch.undo()
    assert not play(draw(seed)).violation
