"""Release 0.1 itself, to test the two promises: its programs keep working, and what it stored opens whole."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.environments import CACHE, built
from support.rig import KEY, PATIENCE
from support.sandboxes import CHECKOUT
from support.server import DIES_WITH_US

PROGRAMS = Path(__file__).with_name("programs")
# The editable install is on the path too, so each program first proves which package it has got.
CHECKED_START = """
import runpy, sys, prefect_horovod
del sys.argv[0]
assert prefect_horovod.__path__ == [sys.argv.pop(0)], prefect_horovod.__path__
runpy.run_path(sys.argv[0], run_name="__main__")
"""


class Version:
    """One version of the package, which runs the programs that were written for the release."""

    def __init__(self, source):
        self.source = source

    def start(self, program, *arguments, python=sys.executable):
        start = [python, "-P", "-c", CHECKED_START, self.source / "prefect_horovod", PROGRAMS / program]
        return subprocess.Popen(
            [*DIES_WITH_US, *map(str, [*start, *arguments])],
            env={**os.environ, "PYTHONPATH": str(self.source)},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def run(self, program, *arguments, **options):
        return _output(self.start(program, *arguments, **options))

    def start_job(self, rig, job):
        settings = job.model_dump_json(exclude_defaults=True)
        rig.launchers.append(self.start("launcher.py", rig.folder.path, KEY, rig.ssh.config_file, settings))
        return rig.launchers[-1]

    def run_job(self, rig, job):
        """One attempt. Returns the lines that the program prints: each event's kind, and then the verdict."""
        return _output(self.start_job(rig, job)).splitlines()

    def abandon_job(self, rig, job):
        """Launch it, and kill its launcher."""
        launcher = self.start_job(rig, job)
        rig.wait_for_steps(6)
        launcher.kill()
        launcher.wait()


def _output(process):
    try:
        printed, errors = process.communicate(timeout=PATIENCE)
    finally:
        process.kill()
    assert process.returncode == 0, printed + errors
    return printed


@pytest.fixture(scope="session")
def release():
    commit = re.search(r"commit=(\w+)", (CHECKOUT / "scripts/setup.d/release.sh").read_text())[1]
    has_commit = ["git", "-C", CHECKOUT, "cat-file", "-e", commit]
    if not (CACHE / "release").exists() and subprocess.run(has_commit, capture_output=True).returncode:
        pytest.skip(f"this clone's history lacks the release, {commit[:7]}: try git fetch --unshallow")
    return Version(built("release") / "src")


@pytest.fixture(scope="session")
def current():
    return Version(CHECKOUT)
