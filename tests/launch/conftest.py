import json
from dataclasses import dataclass
from pathlib import Path

import pytest
from support.environments import built

from prefect_horovod.hosts import Allocation
from prefect_horovod.hosts.parsing import parse_hosts
from prefect_horovod.model.job import Job
from prefect_horovod.remote.pool import ConnectionPool
from prefect_horovod.supervise.trial import run_trial
from prefect_horovod.testing import wait_until

RANKS = "ranks.py"


def allocate(box, hosts, slurm=None):
    box.copy(Path(__file__).with_name(RANKS), RANKS)
    return Allocation(hosts=parse_hosts(hosts, "the test"), ssh=box.ssh, slurm=slurm)


@dataclass
class Mpi:
    """One of the three, and a Python whose mpi4py works with each."""

    name: str
    mpirun: str
    python: str

    def job(self, *arguments, prefix=(), **settings):
        return Job(
            [*prefix, self.python, RANKS, *arguments], **{"mpirun": self.mpirun, "deadline": 90, **settings}
        )

    async def launch(self, box, hosts, *, slurm=None, **settings):
        """What each rank of a successful job saw, in order."""
        async with ConnectionPool(box.ssh) as pool:
            trial = await run_trial(pool, allocate(box, hosts, slurm), self.job(**settings))
        assert trial.evidence is None, trial.evidence.model_dump_json(indent=1, exclude_defaults=True)
        wait_until(lambda: not any(host.processes() for host in box.hosts), what="the hosts to be idle")
        return [json.loads(output.removeprefix("report")) for _, output in sorted(trial.outputs.items())]


@pytest.fixture(name="allocate")
def allocate_fixture():
    return allocate


@pytest.fixture(scope="module", params=["system", "openmpi5", "mpich"])
def mpi(request, mpi_python):
    """The system's is on the PATH (Open MPI 4.1 on Debian 12). The others are known by a path alone."""
    mpirun = "mpirun" if request.param == "system" else str(built(request.param) / "bin/mpirun")
    return Mpi(request.param, mpirun, mpi_python)
