"""The whole agent, on the oldest and the newest Python, in a locale that knows only ASCII."""

import json
import random
import subprocess
from pathlib import Path

import pytest
from support.environments import built

import prefect_horovod.agent
from prefect_horovod.diagnose import diagnose
from prefect_horovod.hosts import provision
from prefect_horovod.model.job import Job
from prefect_horovod.preflight import Checks, Target, run_preflight
from prefect_horovod.remote.pool import ConnectionPool
from prefect_horovod.supervise.trial import run_trial

PIECES = [" ", "'", '"', "$HOME", "$(id)", "`id`", ";", "\n", "\\", "*", ":", "-x", "é", "日本", "\udcff"]
ECHO = """
import json, os, sys
given = [sys.argv[1:], [os.environ["V%d" % number] for number in range(40)]]
print(json.dumps([[os.fsencode(text).hex() for text in texts] for texts in given]))
print(os.environ["HF_TOKEN"], end="")
"""
FAULTS = """
import os, sys, time
def wait_for_ever():
    open(sys.argv[1], "w").close()
    time.sleep(600)
if os.environ["RANK"] == "0":
    wait_for_ever()
while not os.path.exists(sys.argv[1]):
    time.sleep(0.01)
raise KeyError("caf\\xe9")
"""


@pytest.fixture(scope="module")
def box(module_sandbox):
    box = module_sandbox(2, shared=True, sshd_options={"SetEnv": "LC_ALL=C"})
    box.write("echo.py", ECHO)
    box.write("faults.py", FAULTS)
    return box


@pytest.fixture(params=["python-oldest", "python-newest"])
def python(request):
    return str(built(request.param) / "bin/python")


@pytest.fixture
async def cluster(box, python, mpi_python):
    ssh = box.ssh.model_copy(update={"python": python})
    async with ConnectionPool(ssh) as pool:
        allocation = await provision("n1,n2", ssh=ssh)
        connection = (await pool.connect(allocation.hosts)).values["n1"]
        assert (
            subprocess.check_output([python, "-V"], text=True)
            .split()[1]
            .startswith(connection.machine.python)
        )
        yield pool, allocation


@pytest.mark.slow
def test_every_module_loads_with_the_standard_library_alone(python):
    package = Path(prefect_horovod.agent.__file__).parent
    imports = "; ".join(f"import agent.{file.stem}" for file in package.glob("*.py"))
    subprocess.run([python, "-BESc", imports], cwd=package.parent, check=True)


async def test_arguments_and_variables_arrive_exactly(cluster, python):
    seeded = random.Random(0)
    texts = ["".join(seeded.choices(PIECES, k=number % 7)) for number in range(40)]
    env = {f"V{number}": text for number, text in enumerate(texts)}
    job = Job([python, "echo.py", *texts], env={**env, "HF_TOKEN": "hünter22"}, setup="true", deadline=60)
    trial = await run_trial(*cluster, job)
    expected = [text.encode(errors="surrogateescape").hex() for text in texts]
    assert trial.outputs == dict.fromkeys((0, 1), json.dumps([expected, expected]) + "\n********")


async def test_an_exception_is_seen_stacks_are_taken_and_all_is_stopped(box, cluster, python):
    flag = str(box.shared / Path(python).parts[-3])
    trial = await run_trial(*cluster, Job([python, "faults.py", flag], deadline=60))
    cause = diagnose(trial.evidence)
    assert (cause.category, cause.ranks) == ("user_code", [1])
    assert "KeyError" in cause.summary
    assert trial.evidence.ranks[0].processes[0].threads[0].frames[0].function == "wait_for_ever"
    assert [found for host in box.hosts for found in host.processes() if "faults.py" in found.argv] == []


async def test_every_check_can_gather_its_facts(cluster, python):
    report = await run_preflight(Target(*cluster, Job([python, "echo.py"]), Checks(skip=["collective"])))
    assert [finding for finding in report.findings if finding.severity != "warning"] == []
