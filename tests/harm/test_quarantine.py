"""A host is quarantined only on evidence against its hardware."""

import pytest

from prefect_horovod.run.quarantine import QuarantineFolder


def quarantined():
    return [record.host for record in QuarantineFolder().records()]


@pytest.mark.parametrize(
    ("fault", "category"),
    [("old-driver:all", "toolchain"), ("no-gpu:n2", "gpu"), ("gpu-busy:n2", "gpu"), ("gpu:all", "gpu")],
)
async def test_a_mistake_in_software_or_a_fault_of_all_hosts_bars_none(rig, fault, category):
    two = rig()
    assert (await two.fails(two.job(f"--fault {fault}:2"))).cause.category == category
    assert quarantined() == []


async def test_a_fault_that_goes_with_its_rank_does_not_take_one_spare_after_another(rig):
    four = rig(4)
    await four.fails(four.job("--fault gpu:1:2"), spares="n3,n4", retries=2)
    assert quarantined() == ["n2"]
