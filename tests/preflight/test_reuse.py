"""The cache, the quick check after a failure, and spares."""

import pytest
from preflight.helpers import PYTHON, allocation, found, install, preflight, statuses

from prefect_horovod.model.host import Host
from prefect_horovod.model.job import Job
from prefect_horovod.preflight import Checks, Passed, check_spare, recheck, run_preflight
from prefect_horovod.preflight.runner import Target
from prefect_horovod.remote.connection import AgentConnection
from prefect_horovod.remote.pool import ConnectionPool

PAIR = ["n1", "n2"]


class Store(dict):
    """Keeps entries as JSON, as Prefect's result storage does."""

    async def __call__(self, key, compute):
        if key not in self:
            self[key] = (await compute()).model_dump_json()
        return Passed.model_validate_json(self[key])


def cached(report):
    return [outcome.check for outcome in report.outcomes if outcome.cached]


@pytest.fixture(scope="module")
def box(module_sandbox):
    return module_sandbox(4)


@pytest.fixture
def calls(monkeypatch):
    made, call = [], AgentConnection.call

    async def noting(connection, request, *timeout):
        made.append((connection.name, type(request).__name__))
        return await call(connection, request, *timeout)

    monkeypatch.setattr(AgentConnection, "call", noting)
    return made


async def test_a_pass_is_reused_until_something_that_it_depends_on_changes(box, calls):
    box["n2"].run([PYTHON, "-m", "venv", "--without-pip", "/opt/env"])
    box["n1"].run([PYTHON, "-m", "venv", "--without-pip", "/opt/env"])
    packages = box["n2"].run("echo /opt/env/lib/*/site-packages").stdout.strip()
    box.write("train.py", "")
    store, secret = Store(), "hunter2-hunter2"

    async def run(*arguments, **changes):
        settings = {"secrets": {"NCCL_TOKEN": secret}, "mpirun_options": ["--mca", "btl_tcp_link", "1"]}
        job = Job(["/opt/env/bin/python", "train.py", *arguments], **{**settings, **changes})
        return await preflight(box, job, names=PAIR, cache=store)

    first = await run()
    calls.clear()
    box["n2"].write(f"{packages}/__pycache__/six.pyc", "")
    box["n2"].write("checkpoint", "")
    again = await run("--steps", "9", secrets={"NCCL_TOKEN": "rotated-since"})
    assert (cached(first), cached(again)) == ([], ["toolchain", "mca"])
    assert (again.findings, again.versions, again.network) == (first.findings, first.versions, first.network)
    assert found(again) == [("warning", "toolchain", [])]
    assert {"DescribeSoftware", "ListMcaParameters"}.isdisjoint(request for _, request in calls)
    assert secret not in str(store)

    install(box["n2"], packages, "six", "1.16.0")
    assert cached(await run()) == []
    box["n2"].power_off()
    box["n2"].power_on()
    assert cached(await run()) == []
    assert cached(await run(setup="true")) == []
    assert len(store) == 4


async def test_a_failure_is_not_cached_and_the_quick_checks_always_run(box):
    store = Store()
    assert not (await preflight(box, names=PAIR, cache=store, expect={"python": "2"})).ok
    assert store == {}
    assert (await preflight(box, names=PAIR, cache=store)).ok
    box["n2"].firewall(against="peers", reject=True)
    report = await preflight(box, names=PAIR, cache=store)
    box["n2"].open_firewall()
    assert found(report) == [("error", "network", ["n2"])]
    assert len(store) == 1


async def test_a_recheck_finds_a_new_fault_without_the_slow_checks_or_the_set_up_command(box, calls):
    job, checks = Job([PYTHON], setup="true"), Checks(skip=["collective"])
    async with ConnectionPool(box.ssh) as pool:
        assert (await run_preflight(Target(pool, allocation(box, PAIR), job, checks))).ok
        calls.clear()
        box["n1"].limit_folder("/tmp", "64k")
        report = await recheck(Target(pool, allocation(box, PAIR), job, checks))
    box["n1"].run("umount /tmp", root=True)
    assert found(report) == [("error", "disk", ["n1"])]
    assert "toolchain" not in statuses(report)
    assert not {request for _, request in calls} & {"DescribeSoftware", "PrepareEnvironment"}


async def test_a_spare_is_compared_with_the_others_without_asking_for_their_toolchains(
    box, mpi_python, calls
):
    job, hosts, spare = Job([mpi_python]), allocation(box, ["n1", "n2", "n3"]), Host(name="n4")
    async with ConnectionPool(box.ssh) as pool:
        reference = await run_preflight(Target(pool, hosts, job, Checks(skip=["collective"])))

        async def findings():
            return found(await check_spare(Target(pool, hosts, job, Checks()), spare, reference))

        calls.clear()
        assert await findings() == []
        assert [name for name, request in calls if request == "DescribeSoftware"] == ["n4"]
        assert ("n4", "StartProcess") in calls

        box["n4"].write("/usr/local/bin/mpirun", "#!/bin/sh\necho 'mpirun (Open MPI) 4.0.3'\n")
        box["n4"].firewall(against=[box["n3"]], reject=True)
        assert (await findings())[:2] == [("error", "network", ["n4"]), ("error", "toolchain", ["n4"])]

        box["n4"].stop_sshd()
        pool.connection(spare).drop()
        assert await findings() == [("error", "ssh", ["n4"])]
