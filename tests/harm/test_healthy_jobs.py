"""Nothing of ours ends a healthy job."""

import asyncio
import subprocess
import time

import pytest
from support.rig import STEP_AND_LOSS, blame

from prefect_horovod import Checkpoints, Checks, Job, PreflightFailed, Progress, Sign
from prefect_horovod.testing import wait_until

SLOW_PATTERN = r"^(?:(?:\w+ ?)*|(?:\w|\w\w| )+)*step (\d+)"
ORDINARY_LINE = (
    "Loading the pretraining corpus from the shared file system with eight workers now. No step yet:"
)


def python(script, *arguments, **settings):
    return Job(["python3", "-c", script, *map(str, arguments)], **settings)


async def test_words_of_trouble_in_a_report_are_progress(rig):
    lines = ["processed {n} files, 0 failed", "timeouts 0", "validation errors: {few}", "{n}: [0.5, 0.25]"]
    script = """
import sys, time
for line in sys.argv[1:]:
    for n in range(25):
        print(line.format(n=n, few=n % 2))
        time.sleep(0.1)
"""
    assert (await rig().run(python(script, *lines, hang_timeout=1.5))).status == "succeeded"


@pytest.mark.parametrize("progress", [None, Progress(pattern=STEP_AND_LOSS)], ids=["any-output", "a-pattern"])
async def test_new_files_in_the_checkpoint_folder_are_progress_until_they_stop(rig, progress):
    two = rig()
    script = """
import os, sys, time
print("step 1 loss 2")
for n in range(20):
    time.sleep(0.3)
    with open(f"{sys.argv[1]}/model-{n}.pt", "w") as file:
        file.write("weights")
time.sleep(3600)
"""
    saved = Checkpoints(folder=str(two.shared / "saved"), pattern="model-{step}.pt", resume=[])
    job = python(script, saved.folder, checkpoints=saved, progress=progress, hang_timeout=2)
    assert (await two.fails(job, retries=0)).cause.category == "hang"
    assert len(two.saved()) == 20


async def test_set_up_runs_for_checks_and_launches_and_never_under_a_running_job(rig, tmp_path):
    two = rig()
    setup = f"echo $(hostname) >> {two.shared}/set-ups; export MADE_TOKEN=made-in-set-up-7"
    progress = Progress(pattern=STEP_AND_LOSS, files=[f"{two.shared}/log.0"])
    job = two.job("--log file", setup=setup, progress=progress)
    two.abandon(job)
    await two.start(job)
    await two.until(lambda: two.said("attached"), "the attach")
    for host in two.box.hosts:
        host.drop_ssh_connections()
    with open(two.shared / "log.0", "a") as log:
        log.write("made-in-set-up-7\n")
    await two.steps_go_on(20)
    with pytest.raises(PreflightFailed) as second_job:
        await two.run(job, run_dir=tmp_path / "second", checks=Checks())
    assert blame(second_job.value.cause) == ("placement", [], ["n1", "n2"])
    (attempt,) = (await two.finish()).attempts
    assert sorted((two.shared / "set-ups").read_text().split()) == ["n1", "n2"]
    copy = next(two.folder.path / name for name in attempt.files if "n1/file-" in name).read_text()
    assert ("********" in copy, "made-in" in copy, attempt.last_step) == (True, False, two.step)


async def test_names_that_only_sound_secret_are_not_masked_and_secrets_are(rig):
    two = rig()
    plain = {
        "METRIC_KEY": "loss",
        "TOKEN_DIR": "/fsx/data",
        "EOS_TOKEN": "<|end|>",
        "WATCHED_KEY": "train_loss",
    }
    secret = {"DB_PASSWD": "hunter22", "OPENAI_APIKEY": "sk-12345", "PREFECT_API_AUTH_STRING": "admin:pass"}
    script = "import os, sys; print(*(os.environ[name] for name in sys.argv[2:]))"
    await two.run(python(script, "/fsx/data/wiki/train_loss", *plain, *secret, env=plain | secret))
    assert two.log(0).decode().split() == [*plain.values(), *["********"] * 3]


async def test_a_variable_can_be_declared_not_secret(rig):
    two = rig()
    job = Job(
        ["sh", "-c", "echo $SHARD_KEY $RUN_KEY"],
        env={"SHARD_KEY": "a1b2c3d4"},
        setup="export RUN_KEY=e5f6a7b8",
        not_secret=["SHARD_KEY", "RUN_KEY"],
    )
    await two.run(job)
    assert two.log(1) == b"a1b2c3d4 e5f6a7b8\n"


async def test_a_secret_that_hides_the_steps_does_not_end_the_job(rig):
    two = rig()
    progress = Progress(pattern=STEP_AND_LOSS)
    job = two.job(
        "--steps 160", env={"DB_PASSWORD": "loss"}, progress=progress, start_timeout=5, hang_timeout=2
    )
    assert (await two.run(job)).status == "succeeded"


def test_a_pattern_that_takes_for_ever_costs_only_the_steps(rig):
    two = rig()
    script = f"import time\nfor n in range(60): print({ORDINARY_LINE!r}, n); time.sleep(0.1)"
    launcher = two.spawn(python(script, progress=Progress(pattern=SLOW_PATTERN), lease=3, grace=0))
    assert launcher.wait(60) == 0, launcher.stderr.read()
    assert any("takes too long" in event.message for event in two.folder.read_result().events)


def test_a_sign_that_takes_for_ever_is_left_out_of_the_diagnosis(rig):
    two = rig()
    sign = Sign(category="disk", pattern=SLOW_PATTERN, summary="slow", fix="none")
    launcher = two.spawn(python(f"print({ORDINARY_LINE!r}); import no_such_module", signs=[sign]))
    assert launcher.wait(60) == 1
    assert two.folder.read_result().cause.category == "toolchain"


def test_a_run_folder_that_hangs_for_longer_than_the_lease_costs_the_job_nothing(rig):
    two = rig()
    launcher = two.spawn(two.job(lease=3, grace=0, hang_timeout=3))
    two.wait_for_steps(3)
    # Opening a named pipe blocks until it has a reader, as opening a file does on a mount that hangs.
    draft = two.folder.path / f".result.json.{launcher.pid}"
    wait_until(lambda: not subprocess.run(["mkfifo", draft], capture_output=True).returncode)
    until = time.monotonic() + 7
    while time.monotonic() < until:
        two.wait_for_steps(3)
    draft.read_bytes()
    wait_until(lambda: (two.folder.path / "result.json").is_file())
    (two.shared / "finish").touch()
    assert launcher.wait(60) == 0, launcher.stderr.read()
    two.assert_whole_log(0)


@pytest.mark.parametrize("gone", ["n2", "n1"])
async def test_a_host_whose_ranks_have_finished_may_lose_power(rig, gone):
    two = rig()
    done = 1 if gone == "n2" else 0
    script = f"""
import os, sys, time
while os.environ["RANK"] != "{done}" and not os.path.exists(sys.argv[1] + "/finish"):
    time.sleep(0.05)
"""
    await two.start(python(script, two.shared, host_timeout=1), step=0)
    await two.until(
        lambda: (
            (result := two.folder.find_result())
            and result.attempts
            and result.attempts[0].ranks[done].role == "finished"
        ),
        "the first rank's end",
    )
    two.box[gone].power_off()
    await two.for_seconds(6)
    assert (await two.finish()).status == "succeeded"


async def test_a_warning_sends_no_signal_to_the_ranks(rig):
    two = rig()
    script = """
import os, signal, sys, time
signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
print("started")
while not os.path.exists(sys.argv[1] + "/finish"):
    time.sleep(0.05)
print("signals:", *signal.sigpending())
"""
    await two.start(python(script, two.shared, hang_timeout=1, warn_only=True), step=0)
    await two.until(lambda: two.said("hang"), "the warning")
    await two.finish()
    assert two.log(0) == two.log(1) == b"started\nsignals:\n"


async def test_a_bug_in_diagnosis_or_in_an_observer_ends_no_job_and_loses_no_verdict(rig, monkeypatch):
    def broken(*_):
        raise KeyError("a bug")

    monkeypatch.setattr("prefect_horovod.diagnose.machines.lost_hosts", broken)
    two = rig()
    two.output = broken
    await two.start(two.job("--fault wait:1:4 --fault kill:1:8", hang_timeout=1, warn_only=True))
    await two.until(lambda: two.said("hang"), "the warning")
    (two.shared / "go-on").touch()
    result = await two.fails()
    assert (two.step, result.cause.category, "a bug" in result.cause.summary) == (7, "unknown", True)


@pytest.mark.parametrize(
    "kill", ["kill 0", "/bin/kill 0", "kill -INT 0", "(sleep 0.1; kill -HUP 0) & wait $!"]
)
async def test_a_script_may_end_its_helpers_by_signalling_its_group(rig, kill):
    script = f"sleep 3600 & trap '' TERM INT HUP; {kill}; exit 0"
    assert (await rig().run(Job(["bash", "-c", script]))).status == "succeeded"


@pytest.mark.mpi_only
async def test_a_script_that_exits_with_0_when_mpirun_is_signalled_has_not_finished(rig):
    two = rig()
    await two.start(two.job("--fault save-on-term:all:1"))
    (mpirun,) = [each for each in two.box["n1"].processes() if each.argv[0].endswith("mpirun")]
    two.box["n1"].run(f"kill {mpirun.pid}")
    assert (await two.fails()).status == "failed"


async def test_a_script_that_exits_with_0_on_a_signal_from_outside_has_not_finished(rig):
    two = rig()
    await two.start(two.job("--fault save-on-term:all:1"))

    def terminate(rank):
        """As a scheduler does, the sender outlasts the rank."""
        pid = two.pids(rank)[0]
        command = f"kill -TERM -$(($(ps -o pgid= {pid}))); while kill -0 {pid}; do sleep 0.02; done"
        two.box.hosts[rank].run(command, check=False)

    await asyncio.gather(*(asyncio.to_thread(terminate, rank) for rank in (0, 1)))
    assert (await two.fails()).status == "failed"


@pytest.mark.parametrize(
    "what", ["/tmp/prefect-horovod-*", "$(find /tmp/prefect-horovod-* -type f)"], ids=["folders", "files"]
)
async def test_deleting_the_agents_files_costs_a_job_nothing(rig, what):
    two = rig()
    await two.start(two.job(), retries=1)
    for host in two.box.hosts * 2:
        host.run(f"rm -rf {what}", check=False)
        await two.steps_go_on(30)
    assert len((await two.finish()).attempts) == len(two.pids(0)) == 1
    two.assert_whole_log(1)


async def test_with_its_files_deleted_a_job_is_still_found_diagnosed_and_stopped(rig):
    two = rig()
    job = two.job("--fault stubborn:0:1 --fault wait:1:40 --fault stuck:1:41", hang_timeout=3, grace=1)
    two.abandon(job)
    for host in two.box.hosts:
        host.run("rm -rf /tmp/prefect-horovod-*", check=False)
    (two.shared / "go-on").touch()
    result = await two.fails(job)
    assert (blame(result.cause), result.attempts[0].unconfirmed_hosts) == (("hang", [1], ["n2"]), [])
    assert "next_batch" in result.cause.summary


async def test_systemds_cleaner_passes_over_a_running_job(rig):
    two = rig()
    await two.start(two.job())
    host = two.box["n2"]
    host.write("/etc/clean.conf", "d /tmp 1777 root root m:10d\n")
    listing = "find /tmp/prefect-horovod-*/*/code -type f | sort"
    before = host.run(listing).stdout
    host.run("touch /tmp/old; find /tmp -exec touch -h -d '11 days ago' {} +")
    host.run("systemd-tmpfiles --clean /etc/clean.conf")
    assert (host.run(listing).stdout, host.run("test -e /tmp/old", check=False).returncode) == (before, 1)
    assert len((await two.finish()).attempts) == 1
