"""Another user of the launcher or a host can't read our secrets, steer our deletions or block our runs."""

import httpx
import psutil
import pytest
from pydantic import ValidationError
from support.command_line import call, finish, start
from support.rig import KEY

from prefect_horovod import Host
from prefect_horovod.testing import wait_until

AS_ANOTHER_USER = "setpriv --reuid 54321 --regid 54321 --clear-groups "


@pytest.mark.usefixtures("mpi_python")
def test_the_temporary_server_answers_nobody_but_its_launcher(tmp_path):
    env = {"PREFECT_API_URL": "", "PREFECT_HOME": str(tmp_path / "prefect")}
    script = f"touch {tmp_path}/started; until [ -e {tmp_path}/finish ]; do sleep 0.1; done"
    launcher = start(
        "run", "-np", 1, "--no-preflight", "--run-dir", tmp_path / "run", "sh", "-c", script, env=env
    )
    try:
        wait_until((tmp_path / "started").exists, 200)
        (port,) = {
            each.laddr.port
            for each in psutil.Process(launcher.pid).net_connections()
            if each.status == "LISTEN"
        }
        wanted = {"include_secrets": True}
        answer = httpx.post(
            f"http://127.0.0.1:{port}/api/block_documents/filter", json=wanted, trust_env=False
        )
    finally:
        (tmp_path / "finish").touch()
    assert "401" not in finish(launcher)[1]
    assert answer.status_code == 401


@pytest.mark.parametrize("squat", ["mkdir -m 777", "touch", "ln -s /var/tmp"])
async def test_a_state_folder_that_another_user_made_first_blocks_nothing(rig, squat):
    two = rig()
    for host in two.box.hosts:
        host.run(f"{AS_ANOTHER_USER}{squat} /tmp/prefect-horovod-0")
    job = two.job()
    two.abandon(job)
    two.box["n2"].run("rm -r /tmp/prefect-horovod-0")  # The job is found again even if the name is freed.
    (two.shared / "finish").touch()
    assert len((await two.run(job)).attempts) == 1
    assert two.box["n1"].run("find /tmp /var/tmp -mindepth 1").stdout == "/tmp/prefect-horovod-0\n"


async def test_another_users_folder_under_our_name_in_dev_shm_is_left_alone(rig):
    two = rig()
    theirs = f"/dev/shm/prefect-horovod-{KEY}/theirs"
    two.box["n2"].run(f"chmod 1777 /dev/shm; {AS_ANOTHER_USER}mkdir -p {theirs}")
    await two.run(two.job("--steps 1"), key=KEY)
    assert two.box["n2"].run(f"test -d {theirs}", check=False).returncode == 0


@pytest.mark.parametrize("name", ["::1%$(word)", "::1%`word`", "fe80::1%a;b", "::1%a b"])
def test_a_host_name_holds_nothing_that_a_shell_would_act_on(name):
    with pytest.raises(ValidationError, match="not a host name"):
        Host(name=name)
    assert Host(name="fe80::1%eth0.7").name


def test_a_user_name_reaches_no_shell_either(tmp_path):
    (tmp_path / "config").write_text("ProxyCommand true %r\n")
    options = ["--ssh-config", tmp_path / "config", "--ssh-user", f"a$(touch {tmp_path}/ran)"]
    said = call("check", "--hosts", "127.0.0.1", *options, status=2)[1]
    assert ("is not a user name" in said, (tmp_path / "ran").exists()) == (True, False)
