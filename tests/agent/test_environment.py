"""A job's variables come through its set-up command exactly, and short commands leave nothing behind."""

import os
import resource

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prefect_horovod.agent.facts import commands, environment
from prefect_horovod.agent.protocol import AgentError, EnvironmentSpec
from prefect_horovod.testing import wait_until

PIECES = [
    " ",
    "'",
    '"',
    "$HOME",
    "$(id)",
    "`id`",
    ";",
    "\n",
    "\n\n",
    "\\",
    "=",
    "*",
    "é",
    "\udcff",
    "\nLimit  ",
]
TEXT = st.lists(st.sampled_from(PIECES), max_size=6).map("".join)


def prepare(setup, workdir="/", **variables):
    made = environment.Environment(
        EnvironmentSpec(
            name="job", variables=variables, secret_names=[], plain_names=[], workdir=str(workdir)
        )
    )
    made.set_up(setup)
    return made


@settings(max_examples=60)
@given(TEXT)
def test_any_value_comes_through_a_set_up_command(value):
    variables = prepare('export COPY="$GIVEN"; echo noise', GIVEN=value).variables
    assert (variables["GIVEN"], variables["COPY"]) == (value, value)
    assert "PREFECT_HOROVOD_SETUP" not in variables


def test_a_set_up_command_can_change_the_folder_the_mask_and_the_limits(tmp_path):
    (tmp_path / "é 'x'").mkdir()
    made = prepare("cd é*; umask 027; ulimit -Sn 99", tmp_path)
    assert (made.workdir, made.umask) == (f"{tmp_path}/é 'x'", 0o027)
    assert made.limits[resource.RLIMIT_NOFILE][0] == 99


def test_a_set_up_command_that_fails_is_quoted_without_secrets():
    with pytest.raises(AgentError, match=r"exited with status 3: bad token \*+$"):
        prepare('echo "bad token $HF_TOKEN"; exit 3', HF_TOKEN="hunter22")


@pytest.mark.parametrize(("rest", "timeout", "status"), [("exit 3", 60, 3), ("wait", 0.5, None)])
def test_a_command_ends_with_all_that_it_started(rest, timeout, status):
    output = commands.run(["sh", "-c", f"sleep 600 & echo $!; {rest}"], timeout)
    assert output.status == status

    def is_gone():
        pid = int(output.stdout)
        return not os.path.exists(f"/proc/{pid}") or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE

    wait_until(is_gone)
