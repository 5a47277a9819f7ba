import json
import signal

import psutil
import pytest
from support.api import Api
from support.command_line import call, finish, start, where

from prefect_horovod.testing import wait_until

pytestmark = pytest.mark.mpi_only

SECRET = "s3cr3t-0123456789"


@pytest.fixture
def two(rig, prefect_server):
    return rig()


def run(rig, *options, script=""):
    places = ["--workdir", "~", "--run-dir", rig.folder.path]
    return ["run", *where(rig.box), *places, *options, "--", *rig.command(script)]


def training(rig, *options):
    launcher = start(*run(rig, "--no-preflight", *options))
    wait_until(lambda: rig.step > 2 or launcher.poll() is not None, 120, "a few steps")
    return launcher


def test_a_failed_job_gives_the_contracts_result_and_its_folder_is_never_overwritten(two):
    out, _ = call(*run(two, script="--fault kill:1:2"), status=1)
    assert "crash: Rank 1 on n2 was killed by SIGKILL" in out
    record = (two.folder.path / "result.json").read_text()
    result = json.loads(record)
    (attempt,) = result["attempts"]
    assert (result["format"], result["status"], attempt["cause"]) == (1, "failed", result["cause"])
    assert (attempt["number"], attempt["hosts"], attempt["unconfirmed_hosts"]) == (1, ["n1", "n2"], [])
    expected = {"rank": 1, "host": "n2", "exit_code": None, "signal": "SIGKILL"}
    assert attempt["ranks"][1].items() >= expected.items()
    assert (two.folder.path / attempt["ranks"][1]["log"]).read_text() == "step 1 loss 2.0000\n"

    assert "has ended (failed)" in call(*run(two), status=2)[1]
    assert (two.folder.path / "result.json").read_text() == record
    assert call("status", two.folder.path)[0] == out
    assert call("logs", two.folder.path)[0] == "[0] step 1 loss 2.0000\n[1] step 1 loss 2.0000\n"
    assert "no rank 2" in call("logs", two.folder.path, "--rank", 2, status=2)[1]


def test_flags_describe_progress_and_checkpoints(two):
    watch = ["--progress", r"step (\d+)", "--hang-timeout", 2, "--no-preflight", "--json"]
    resume = ["--checkpoint-dir", two.shared / "saved", "--checkpoint-pattern", "model-{step}.pt"]
    script = "--steps 9 --save-every 5 --fault stuck:0:7:1"
    out, _ = call(*run(two, *watch, *resume, "--resume-args", "--load {path}", script=script))
    first, second = json.loads(out)["attempts"]
    assert (first["cause"]["category"], second["resumed_from"], second["last_step"]) == ("hang", 5, 9)


def test_a_failed_preflight_gives_a_cause_and_no_attempts(two):
    two.box["n2"].stop_sshd()
    result = json.loads(call(*run(two, "--json"), status=1)[0])
    assert (result["cause"]["category"], result["cause"]["hosts"], result["attempts"]) == ("ssh", ["n2"], [])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_stops_the_job(two, prefect_server, number):
    launcher = training(two)
    launcher.send_signal(number)
    assert "Traceback" not in finish(launcher, 130)[1]
    assert not any(host.processes() for host in two.box.hosts)
    assert two.folder.read_result().status == "cancelled"
    runs = Api(prefect_server).post("/flow_runs/filter", sort="START_TIME_DESC", limit=20)
    (ours,) = [each for each in runs if each["parameters"].get("run_dir") == str(two.folder.path)]
    assert ours["state_type"] == "CANCELLED"


def test_after_a_kill_the_same_command_attaches_and_logs_follow_to_the_end(two):
    launcher = training(two)
    launcher.kill()
    launcher.communicate()
    assert "Its launcher is gone" in call("status", two.folder.path)[0]
    assert " running on n[1-2]" in call("status", *where(two.box))[0]
    again = start(*run(two))
    wait_until(lambda: "attached" in [event.kind for event in two.folder.read_result().events], 120)
    following = start("logs", two.folder.path, "--follow", "--rank", 1)
    wait_until(lambda goal=two.step + 20: two.step > goal)
    (two.shared / "finish").touch()
    finish(again)
    assert len(two.pids(0)) == 1
    two.assert_whole_log(1)
    assert finish(following)[0].encode() == two.log(1)


@pytest.mark.parametrize("launcher_lives", [True, False])
def test_stop_ends_the_job(two, launcher_lives):
    launcher = training(two)
    if not launcher_lives:
        launcher.kill()
    assert call("stop", two.folder.path)[0] == "The run has ended: cancelled.\n"
    finish(launcher, 130 if launcher_lives else -signal.SIGKILL)
    two.assert_clean()


def test_a_job_is_stopped_by_its_key_without_its_folder(two):
    launcher = training(two)
    (job,) = json.loads(call("status", "--json", *where(two.box))[0])
    call("stop", *where(two.box), job["key"])
    finish(launcher, 130)
    two.assert_clean()


def test_a_quarantined_host_is_listed_and_released(two):
    call(*run(two, "--no-preflight", script="--fault gpu:n2:1"), status=1)
    assert call("quarantine")[0].startswith("n2 ")
    call("quarantine", "--release", "n2")
    assert call("quarantine")[0] == "No host is in quarantine.\n"


@pytest.mark.usefixtures("mpi_python")
def test_with_nothing_configured_it_runs_on_this_machine_and_leaves_no_server(tmp_path):
    env = {"PREFECT_API_URL": "", "PREFECT_HOME": str(tmp_path / "prefect"), "HUB": SECRET}
    options = ["-np", 2, "-x", "COLOUR=teal", "--secret-env", "HUB", "--run-dir", tmp_path / "run"]
    launcher = start("run", *options, "sh", "-c", 'echo "$RANK $COLOUR $HUB"', env=env)
    children = wait_until(psutil.Process(launcher.pid).children, 60, "the temporary server")
    assert SECRET not in "".join(finish(launcher))
    assert call("logs", tmp_path / "run")[0] == "[0] 0 teal ********\n[1] 1 teal ********\n"
    assert not any(child.is_running() for child in children)
    assert not any(SECRET.encode() in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--hosts=-oProxyCommand=x -- true", "starts with '-'"),
        ("--hosts ./no-such-file -- true", "no-such-file"),
        ("--hosts localhost", "COMMAND"),
        ("--hosts localhost --hang-timeout 0 -- true", "hang_timeout"),
        ("--hosts localhost --retries many -- true", "--retries"),
        ("--hosts localhost --skip colective -- true", "did you mean collective"),
        ("--hosts localhost --progress ( -- true", "not a regular expression"),
        ("--hosts localhost --checkpoint-dir out -- true", "--resume-args"),
        ("--hosts localhost --secret-env NOT_SET -- true", "NOT_SET"),
        ("--hosts localhost --run-dir /dev/null/run -- true", "run folder"),
    ],
)
def test_bad_input_is_one_line(arguments, words):
    out, error = call("run", *arguments.split(), status=2)
    assert (out, error.count("\n")) == ("", 1)
    assert words in error
