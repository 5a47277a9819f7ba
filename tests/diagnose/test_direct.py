"""Causes when agents start the ranks, and the errors of our own requests as evidence."""

import os
import subprocess

import pytest
from diagnose.helpers import SHUT_DOWN, attempt, explained, raised, rank, verdict, waiting
from support.environments import built

from prefect_horovod.diagnose import diagnose
from prefect_horovod.diagnose.signs import TABLE
from prefect_horovod.diagnose.signs.toolchain import NO_MPIRUN
from prefect_horovod.launch.direct import NO_MPI_INIT
from prefect_horovod.model.text import LINE_CHARS, MOST_LINES

MARK = "prefect-horovod-found-no-mpirun"
DEAD = {"daemon_failed": True, "daemon_log": "OSError: [Errno 28] No space left on device\n"}


def direct(trigger, *ranks, **fields):
    return diagnose(attempt(trigger, *ranks, launcher="direct", **fields))


def unstarted(*numbers):
    return [rank(number, started=False) for number in numbers]


@pytest.mark.parametrize("trigger", ["mpi_failed", "no_start", "no_progress", "rank_failed"])
@pytest.mark.parametrize("n2", [{}, {"daemon_failed": True}])
@pytest.mark.parametrize(
    "ranks",
    [
        waiting(0, 1, 2, 3),
        unstarted(0, 1, 2, 3),
        waiting(0, 1) + unstarted(2, 3),
        [*waiting(0, 1, 2), rank(3, exit_code=0)],
        [*waiting(0, 1, 2), rank(3, exit_code=1, raised=raised(SHUT_DOWN))],
    ],
)
def test_no_cause_speaks_of_mpi(trigger, n2, ranks):
    cause = direct(trigger, *ranks, hosts={"n2": n2})
    assert "mpi" not in f"{cause.summary} {cause.fix}".lower()


def test_only_the_sign_of_a_missing_mpirun_names_it():
    assert [sign for sign in TABLE if "mpirun" in sign.summary + sign.fix] == [NO_MPIRUN]


@pytest.mark.parametrize("trigger", ["mpi_failed", "no_progress"])
@pytest.mark.parametrize("last", [*waiting(3), rank(3, signal="SIGKILL"), rank(3, exit_code=3)])
def test_a_dead_daemon_changes_nothing_where_ranks_ran(trigger, last):
    ranks = [*waiting(0, 1, 2), last]
    assert direct(trigger, *ranks, hosts={"n2": DEAD}) == direct(trigger, *ranks)


def test_a_daemon_that_died_before_its_ranks_started_is_the_cause():
    ranks = waiting(0, 1) + unstarted(2, 3)
    assert verdict(direct("mpi_failed", *ranks, hosts={"n2": DEAD})) == ("disk", [], ["n2"])
    assert verdict(direct("no_start", *ranks, hosts={"n2": {"daemon_failed": True}})) == ("crash", [], ["n2"])


@pytest.mark.parametrize("launcher", ["mpi", "direct"])
@pytest.mark.parametrize(
    ("trigger", "ranks", "n2"),
    [
        ("host_lost", waiting(0, 1, 2, 3), {"lost": True}),
        ("out_of_reach", waiting(0, 1, 2, 3), {"unheard": True}),
        ("out_of_reach", waiting(2, 3), {"unheard": True}),
        ("rank_failed", [rank(0, exit_code=1, raised=raised(SHUT_DOWN)), rank(2)], {"unheard": True}),
        ("no_start", waiting(0, 1) + unstarted(2, 3), {}),
        ("no_start", unstarted(2, 3), {}),
    ],
)
def test_the_last_error_of_a_host_reaches_its_cause(launcher, trigger, ranks, n2):
    hosts = {"n1": {"last_error": "a blip"}, "n2": {"last_error": "no route to host", **n2}}
    cause = diagnose(attempt(trigger, *ranks, hosts=hosts, launcher=launcher))
    assert cause.evidence[-1] == "n2: no route to host"
    assert "n1: a blip" not in cause.evidence


def test_a_bystanders_last_error_is_left_out():
    failed = rank(0, exit_code=1, raised=raised("KeyError: 'x'"))
    cause = direct("rank_failed", failed, rank(2), hosts={"n2": {"unheard": True, "last_error": "reset"}})
    assert (cause.hosts, cause.evidence[-1]) == (["n1"], "KeyError: 'x'")


def test_last_errors_are_bounded():
    lost = {"lost": True, "last_error": "via https://me:secret@proxy\n\x1b[31m" + "x" * 9000}
    cause = direct("host_lost", *waiting(*range(200)), hosts={f"n{n}": lost for n in range(1, 101)})
    assert len(cause.evidence) < MOST_LINES and cause.evidence[-1] == "... and 95 more hosts"
    assert all(len(line) <= LINE_CHARS and line.isprintable() for line in cause.evidence)
    assert "secret" not in str(cause.evidence)


@pytest.mark.parametrize("library", [None, "openmpi5", "mpich"])
def test_a_real_mpi_init_without_mpirun_fails_and_is_explained(mpi_python, library, tmp_path):
    hidden = {"PATH": str(tmp_path)} | ({} if library else {"OPAL_BINDIR": str(tmp_path)})
    libraries = {"LD_LIBRARY_PATH": str(built(library) / "lib")} if library else {}
    done = subprocess.run(
        [mpi_python, "-c", "from mpi4py import MPI"],
        env={**os.environ, **NO_MPI_INIT, **hidden, **libraries},
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert done.returncode > 0
    cause = direct("rank_failed", rank(0), rank(1, exit_code=done.returncode, log_tail=done.stderr))
    assert (*verdict(cause), cause.fix) == ("toolchain", [], [], NO_MPIRUN.fix)
    assert explained(done.stderr).fix == NO_MPIRUN.fix


def test_the_mark_outweighs_a_crash_that_follows_it():
    crashed = rank(0, signal="SIGSEGV", log_tail=f"Component: {MARK}\nSegmentation fault\n")
    assert direct("rank_failed", crashed).fix == NO_MPIRUN.fix


@pytest.mark.parametrize("form", ["{}={}", " '{}': '{}',", 'declare -x {}="{}"'])
def test_a_script_that_prints_its_variables_is_not_taken_for_one_that_uses_mpi(form):
    log = "".join(form.format(*pair) + "\n" for pair in NO_MPI_INIT.items())
    failed = rank(0, exit_code=1, raised=raised("KeyError: 'x'"), log_tail=log)
    assert direct("rank_failed", failed).category == "user_code"
