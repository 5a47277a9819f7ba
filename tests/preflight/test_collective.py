import json

import pytest
from preflight.helpers import PYTHON, found, only, preflight
from support.environments import built

from prefect_horovod.agent.inject.trial import MARK
from prefect_horovod.model.job import Job
from prefect_horovod.preflight.collective import judge
from prefect_horovod.testing import wait_until

# Small packets pass, so that a connection opens, and then its data vanishes: a wrong MTU on the way.
BLACK_HOLE = """
add table ip hole
add chain ip hole input {{ type filter hook input priority 0; }}
add rule ip hole input ip saddr != {{ {launcher}, 127.0.0.1, {own} }} meta length > 1200 drop
"""


@pytest.fixture(scope="module")
def box(module_sandbox):
    return module_sandbox(4)


def note(report):
    return next(outcome.note for outcome in report.outcomes if outcome.check == "collective")


def assert_nothing_is_left(box):
    wait_until(lambda: not any(host.processes() for host in box.hosts))
    assert [host.run("ls -A /tmp /dev/shm").stdout.count("prefect-horovod") for host in box.hosts] == [0] * 4


async def test_horovod_sums_across_hosts_with_the_framework_that_it_was_built_for(box, training_python):
    report = await preflight(box, Job([training_python]), names=["n1", "n2"], skip=[])
    assert found(report) == []
    assert note(report).startswith("horovod.mxnet, 2 ranks on CPUs, allreduce ")
    assert_nothing_is_left(box)


async def test_torch_distributed_sums_across_hosts(box):
    box.write("ddp.py", "import torch.distributed\n")
    job = Job([str(built("pytorch") / "bin/python"), "ddp.py"])
    report = await preflight(box, job, names=["n1", "n2"], skip=[])
    assert found(report) == []
    assert note(report).startswith("torch, 2 ranks")


async def test_without_a_stack_the_allreduce_is_unchecked_and_not_a_pass(box):
    report = await preflight(box, Job([PYTHON], setup="export PYTHONNOUSERSITE=1"), names=["n1"], skip=[])
    assert found(report) == [("unchecked", "toolchain", [])]


async def test_ranks_that_would_each_train_alone_are_found(box, mpi_python):
    """mpi4py loads MPICH's library, under Open MPI's mpirun."""
    box.write("bin/python", f'#!/bin/sh\nunset $(env | grep -o "^PMIX[^=]*")\nexec {mpi_python} "$@"\n')
    job = Job(["bin/python"], env={"MPI4PY_LIBMPI": str(built("mpich") / "lib/libmpi.so.12")})
    report = await preflight(box, job, names=["n1", "n2"], skip=[])
    assert found(report) == [("error", "toolchain", ["n1", "n2"])]
    assert "a world of 1, not 2" in report.cause.summary


async def test_a_host_whose_library_is_broken_is_found_by_splitting(box, mpi_python):
    job = Job([mpi_python], setup='[ "$(hostname)" != n3 ] || export MPI4PY_LIBMPI=/lost/libmpi.so')
    report = await preflight(box, job, names=["n1", "n2", "n3"], skip=[])
    assert found(report) == [("error", "toolchain", ["n3"])]
    assert "/lost/libmpi.so" in report.model_dump_json()
    assert_nothing_is_left(box)


async def test_a_host_that_hangs_the_allreduce_is_found_by_splitting(box, mpi_python):
    rules = BLACK_HOLE.format(launcher=box.launcher_address, own=box["n3"].address)
    box["n3"].run(["nft", "-f", "-"], input=rules, root=True)
    try:
        report = await preflight(box, Job([mpi_python]), skip=[], timeout=12)
    finally:
        box["n3"].open_firewall()
    assert found(report) == [("error", "network", ["n3"])]
    assert_nothing_is_left(box)


async def test_a_host_far_below_the_median_warns(box, mpi_python):
    box["n2"].run("tc qdisc add dev eth0 root tbf rate 30mbit burst 64k latency 50ms", root=True)
    try:
        report = await preflight(box, Job([mpi_python]), names=["n1", "n2", "n3"], skip=[])
    finally:
        box["n2"].run("tc qdisc delete dev eth0 root", root=True)
    assert found(report) == [("warning", "network", ["n2"])]
    assert note(report).startswith("mpi4py, 3 ranks")


async def test_docker_host_networking_with_a_misspelt_setting_and_stopped_ranks(sandbox, mpi_python):
    """Ranks spun inside hvd.init() on such a cluster, whose user had written `oob_tcp_include`."""
    box = sandbox(2, ssh_port=12345)
    for host in box.hosts:
        host.add_docker_bridge()
    box["n2"].start(["sh", "-c", "kill -STOP $$"], env={"OMPI_COMM_WORLD_RANK": "1"})
    wait_until(lambda: [process.state for process in box["n2"].processes()] == ["T"])
    job = Job([mpi_python], mpirun_options=["-mca", "oob_tcp_include", "eth0"])
    report = await preflight(box, job, skip=[])
    assert found(report) == [("warning", "placement", ["n2"]), ("warning", "toolchain", [])]
    assert "stopped ranks" in only(report, "leftovers").summary
    assert "did you mean oob_tcp_if_include?" in only(report, "mca").summary
    assert note(report).startswith("mpi4py, 2 ranks")
    assert "T" in [process.state for process in box["n2"].processes()]


def test_a_wrong_sum_names_the_host_that_got_it():
    def output(total):
        return MARK + json.dumps({"size": 2, "sums": [3, total], "seconds": 1, "bytes": 4, "on_gpu": False})

    placed = {0: "n1", 1: "n2"}
    assert judge("mpi4py", placed, {0: output(3), 1: output(3)}).cause is None
    assert judge("mpi4py", placed, {0: output(3), 1: output(3.5)}).cause.hosts == ["n2"]
    assert judge("mpi4py", placed, {0: "", 1: output(3)}).cause.hosts == ["n1"]
