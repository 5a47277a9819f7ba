"""What a sandbox's hosts are like, and that they go away."""

import os
import pwd
import subprocess
import sys
import uuid
from pathlib import Path

import psutil
import pytest
from support.ssh import ssh

import prefect_horovod
from prefect_horovod.model.errors import BadInput
from prefect_horovod.testing import Sandbox, SandboxError, wait_until
from prefect_horovod.testing.switch import FOLDERS


def is_routed(address):
    return address in subprocess.run(["ip", "address"], capture_output=True, text=True).stdout


def is_running(marker):
    return any(marker in (found.info["cmdline"] or ()) for found in psutil.process_iter(["cmdline"]))


def test_hosts_are_separate_machines(sandbox):
    box = sandbox(["algo-1", "algo-2.cluster.example"], interfaces={"algo-1": "ens5"})
    identity = "hostname; ls /sys/class/net | grep ^e; cat /etc/machine-id /proc/sys/kernel/random/boot_id"
    one, two = (
        ssh(box, name, f"{identity}; readlink /proc/self/ns/ipc").stdout.split() for name in box.names
    )
    assert one[:2] == ["algo-1", "ens5"]
    assert two[:2] == ["algo-2.cluster.example", "eth0"]
    assert not set(one) & set(two)
    assert box.hosts[1].run("getent hosts algo-1").stdout.split()[0] == box["algo-1"].address
    assert box.hosts[0].run("ip route show default").stdout == ""


def test_what_a_host_writes_is_its_own_except_in_the_shared_folder(sandbox):
    box = sandbox(2, shared=True)
    name = uuid.uuid4().hex
    private = [f"{folder}/{name}" for folder in ("/tmp", "/var/tmp", "/dev/shm", "/run", "/etc", Path.home())]
    box["n1"].run(["touch", *private, box.shared / name])
    seen = box["n2"].run(["ls", *private, box.shared / name], check=False).stdout.split()
    assert seen == [str(box.shared / name)]
    assert [path for path in [*private, *seen] if os.path.exists(path)] == seen


def test_one_host_can_have_a_different_file(sandbox, tmp_path):
    box = sandbox(2, shared=True)
    script = box.shared / "train.py"
    box.write(script, "common")
    box["n2"].write(script, "odd")
    box["n2"].write("/usr/bin/awk", "#!/bin/sh\necho replaced")  # On Debian, an absolute symbolic link.
    assert [script.read_text(), box["n1"].read(script), box["n2"].read(script)] == ["common", "common", "odd"]
    awk = ["awk", 'BEGIN { print "real" }']
    assert [host.run(awk).stdout for host in box.hosts] == ["real\n", "replaced\n"]
    assert subprocess.check_output(awk) == b"real\n"

    (tmp_path / "data").mkdir()
    (tmp_path / "data/é x").write_text("copied")
    box.copy(tmp_path, "/srv/job")
    assert [host.read("/srv/job/data/é x") for host in box.hosts] == ["copied", "copied"]


def test_paths_can_be_hidden_and_exposed(sandbox, tmp_path):
    (tmp_path / "seen").touch()
    (tmp_path / "unseen").touch()
    package = Path(prefect_horovod.__file__).parent
    (host,) = sandbox(1, expose=[tmp_path], hide=[package, tmp_path / "unseen"]).hosts
    assert host.run(["ls", tmp_path]).stdout == "seen\n"
    assert host.run(["ls", package]).stdout == ""
    assert (tmp_path / "unseen").exists()


def test_another_user_shell_and_port(sandbox, mpi_python):
    box = sandbox(1, user="trainer", shell="dash", ssh_port=12345, sshd_options={"SetEnv": "SITE=lab"})
    box.write("job/hello.py", "from mpi4py import MPI; print(MPI.get_vendor()[0])")
    command = f"echo $USER $0 $SITE ${{SSH_CONNECTION##* }}; touch job/log && {mpi_python} job/hello.py"
    assert ssh(box, "n1", command).stdout == "trainer dash lab 12345\nOpen MPI\n"
    assert box["n1"].run("id -un").stdout == "trainer\n"
    assert "trainer" not in [entry.pw_name for entry in pwd.getpwall()]


def test_plain_mpirun_works_only_once_hosts_trust_each_other(sandbox, mpi_python):
    box = sandbox(2)
    refused = box["n1"].run("ssh -o BatchMode=yes -o StrictHostKeyChecking=no n2 true", check=False)
    assert "Permission denied" in refused.stderr
    box.trust_each_other()
    job = "from mpi4py.MPI import COMM_WORLD as world; import os; print(world.allreduce([os.uname()[1]]))"
    done = box["n1"].run(["mpirun", "--allow-run-as-root", "-H", "n1,n2", mpi_python, "-c", job])
    assert done.stdout.count("['n1', 'n2']") == 2


def test_processes_are_listed_with_their_state_and_orphans_are_reaped(sandbox):
    (host,) = sandbox(1).hosts
    assert host.processes() == []
    pid = int(host.run("setsid sleep 600 >/dev/null 2>&1 & echo $!").stdout)
    wait_until(lambda: [(found.pid, found.argv) for found in host.processes()] == [(pid, ("sleep", "600"))])
    host.run(f"kill -STOP {pid}")
    wait_until(lambda: host.processes()[0].state == "T")
    host.run(f"kill -KILL {pid}")
    wait_until(lambda: host.run(f"test -e /proc/{pid}", check=False).returncode)


def test_a_failed_or_late_command_raises_and_leaves_nothing(sandbox):
    (host,) = sandbox(1).hosts
    with pytest.raises(SandboxError, match=r"n1: exit status 3 .*\nno luck"):
        host.run("echo no luck >&2; exit 3")
    with pytest.raises(subprocess.TimeoutExpired):
        host.run("sleep 600; true", timeout=0.2)
    wait_until(lambda: not host.processes())


def test_two_sandboxes_run_at_once_and_close_apart(sandbox):
    first, second = sandbox(1), sandbox(20)
    stopped = first["n1"].start("kill -STOP $$")
    wait_until(lambda: [found.state for found in first["n1"].processes()] == ["T"])
    assert is_routed(first.launcher_address)
    first.close()
    assert stopped.poll() is not None
    assert not first.home.parent.exists()
    assert not is_routed(first.launcher_address)
    second.trust_each_other()
    assert ssh(second, "n20", "ssh n19 hostname").stdout == "n19\n"


def test_nothing_is_left_when_the_owner_is_killed(sandbox):
    marker = f"600.{uuid.uuid4().int}"
    script = Path(__file__).with_name("owner.py")
    with subprocess.Popen([sys.executable, script, marker], stdout=subprocess.PIPE, text=True) as owner:
        try:
            home, address = owner.stdout.readline().split()
            wait_until(lambda: is_running(f"{marker}s"))
        finally:
            owner.kill()
    wait_until(lambda: not is_running(f"{marker}s"), what="the host's process to end")
    wait_until(lambda: not Path(home).parent.exists(), what="the folder to go")
    wait_until(lambda: not is_routed(address), what="the network to go")


def test_a_folder_that_a_crash_of_the_machine_left_is_swept(sandbox):
    live = sandbox(1)
    abandoned = FOLDERS / uuid.uuid4().hex
    (abandoned / "disks").mkdir(parents=True)
    sandbox(1)
    assert not abandoned.exists()
    assert live.home.exists()


def test_a_bad_sshd_option_is_named(sandbox):
    with pytest.raises(SandboxError, match="Bad configuration option: MaxStartup"):
        sandbox(1, sshd_options={"MaxStartup": 2})


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"hosts": 0}, "1 to 250 hosts"),
        ({"hosts": 10**9}, "1 to 250 hosts"),
        ({"hosts": "n1"}, "a list of names"),
        ({"hosts": ["a", "a"]}, "two hosts are named 'a'"),
        ({"hosts": ["-a"]}, "starts with '-'"),
        ({"hosts": ["localhost"]}, "can't be named"),
        ({"user": "a:b"}, "not a user name"),
        ({"ssh_port": 0}, "port"),
        ({"shell": "no-such-shell"}, "no shell"),
        ({"interfaces": {"n9": "ens5"}}, "no host 'n9'"),
        ({"interfaces": {"n1": "a b"}}, "interface's name"),
        ({"expose": ["/no/such/folder"]}, "no folder"),
    ],
)
def test_bad_settings_are_refused(options, problem):
    with pytest.raises(BadInput, match=problem):
        Sandbox(**options)


def test_wait_until_returns_the_value_or_says_what_it_waited_for():
    answers = iter([None, [], ["ready"]])
    assert wait_until(lambda: next(answers)) == ["ready"]
    with pytest.raises(TimeoutError, match=r"waited 0\.01 s for a miracle"):
        wait_until(lambda: False, 0.01, "a miracle")
