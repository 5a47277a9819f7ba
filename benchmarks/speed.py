"""How long it takes to check hosts, to launch, and to launch again."""

import subprocess
import sys
import tempfile
import time
from collections import defaultdict

from benchmarks.injuries import FIREWALL, SSH_DROPPED, WHILE_RUNNING
from benchmarks.rig import (
    CACHE,
    MPI_PYTHON,
    cluster,
    heading,
    launched,
    mpirun,
    our_command,
    ratio,
    row,
    spread,
    timed,
)
from prefect_horovod import Checks, Job, Policy
from prefect_horovod.testing import Sandbox, wait_until

IDLE = ["sh", "-c", "echo $$ >/tmp/rank; echo up; exec sleep 3600"]
# What we use. OpenSSH prefers a post-quantum exchange, which takes many times the CPU.
CHEAP_KEX = "-oKexAlgorithms=curve25519-sha256"


async def preflight(hosts: int = 64, rounds: int = 3) -> None:
    """Seconds for the whole program, Python's start included. The programs take turns."""
    with cluster(hosts) as box, tempfile.TemporaryDirectory() as cache:
        config = str(box.ssh.config_file)
        clush = [f"{CACHE}/clush/bin/clush", "-S", "-w", ",".join(box.names), "-o"]
        reach = [sys.executable, "-m", "benchmarks.reach"]
        programs = {
            "clush true": [*clush, f"-F {config}", "true"],
            "clush true, with our key exchange": [*clush, f"-F {config} {CHEAP_KEX}", "true"],
            "paramiko, one by one": [*reach, "paramiko", config, *box.names],
            "check --skip collective": [*our_command(box, "check", box.names), "--skip", "collective"],
            "the same, cached": [*reach, cache, config, *box.names],
        }
        timed(programs["the same, cached"])
        seconds = defaultdict(list)
        for _ in range(rounds):
            for name, command in programs.items():
                seconds[name].append(timed(command))
    _compare(seconds)


async def blocked(hosts: int = 4, rounds: int = 3) -> None:
    """Seconds until `check`, with default settings, has named a blocked host and ended."""
    heading("fault", "seconds")
    with cluster(hosts) as box:
        check = [*our_command(box, "check", box.names), "--", MPI_PYTHON, "jobs/steps.py"]
        for fault in (SSH_DROPPED, FIREWALL):
            fault.strike(box["n2"], rank=1)
            row(fault.name, spread([timed(check, status=1) for _ in range(rounds)]))
            fault.undo(box["n2"])


async def launch(hosts: int = 64, rounds: int = 3, methods: str = "mpi,direct") -> None:
    """Seconds from the launch until every rank's first line has reached the launcher."""
    seconds = defaultdict(list)
    with cluster(hosts, for_peers=True) as box:
        for _ in range(rounds):
            seconds["mpirun over ssh"].append(_mpirun_until_all_print(box))
            for method in methods.split(","):
                job = Job.model_validate({"command": IDLE, "launcher": method})
                async with launched(box, job, policy=Policy(retries=1)) as launcher:
                    seconds[f"{method}, cold"].append(await launcher.all_started() - launcher.began)
                    killed = time.time()
                    box.hosts[-1].run("kill -KILL $(cat /tmp/rank)")
                    again = await launcher.all_started(attempt=2)
                    began = launcher.result.attempts[1].started_at.timestamp()
                    seconds[f"{method}, a restart"].append(again - began)
                    seconds[f"{method}, from the kill of a rank"].append(again - killed)
                wait_until(lambda: not any(host.processes() for host in box.hosts))
    _compare(seconds)


async def restart(hosts: int = 4, rounds: int = 5) -> None:
    """Seconds from a killed mpi4py rank until every new rank has made a step, with the checks in between."""
    job = Job([MPI_PYTHON, "jobs/faulty.py", "jobs/steps.py", "mpi4py", "600"])
    seconds = []
    with cluster(hosts) as box:
        for _ in range(rounds):
            checks = Checks(skip=["collective"])
            async with launched(box, job, policy=Policy(retries=1), checks=checks) as launcher:
                await launcher.all_started()
                killed = time.time()
                WHILE_RUNNING[0].strike(box["n2"], rank=1)
                seconds.append(await launcher.all_started(attempt=2) - killed)
    print(spread(seconds))


def _mpirun_until_all_print(box: Sandbox) -> float:
    began = time.monotonic()
    with box["n1"].start([*mpirun(box.names), *IDLE], stdout=subprocess.PIPE) as process:
        assert process.stdout and all(process.stdout.readline() == b"up\n" for _ in box.hosts)
        seconds = time.monotonic() - began
        (pid,) = [found.pid for found in box["n1"].processes() if found.argv[0] == "mpirun"]
        box["n1"].run(f"kill {pid}")
    wait_until(lambda: not any(host.processes() for host in box.hosts))
    return seconds


def _compare(seconds: dict[str, list[float]]) -> None:
    peer = next(iter(seconds))
    heading("", "seconds", f"times {peer}")
    for name, values in seconds.items():
        row(name, spread(values), ratio(values, seconds[peer]))
