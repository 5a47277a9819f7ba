"""Each fault does what its name says, and can be undone."""

import socket
import subprocess

import pytest
from support.ssh import ssh, ssh_command

from prefect_horovod.model.errors import BadInput
from prefect_horovod.testing import SandboxError, wait_until

SILENCE = 0.4


def knock(source, target, port=22):
    """What a TCP connection meets, from a host or (None) the launcher. A closed port refuses."""
    if source is None:
        try:
            socket.create_connection((target.address, port), SILENCE).close()
        except ConnectionRefusedError:
            return "refused"
        except OSError:
            return "silent"
        return "open"
    done = source.run(f"timeout {SILENCE} bash -c ': </dev/tcp/{target.name}/{port}'", check=False)
    return "open" if done.returncode == 0 else "refused" if "refused" in done.stderr else "silent"


@pytest.fixture
def connected():
    """Opens an SSH session that echoes what it is sent."""
    sessions = []

    def connect(box, name):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        sessions.append(subprocess.Popen(ssh_command(box, name, "echo hello; exec cat"), **pipes))
        assert sessions[-1].stdout.readline() == b"hello\n"
        return sessions[-1]

    yield connect
    for session in sessions:
        session.kill()
        session.communicate()


def echoes(session):
    session.stdin.write(b"ping\n")
    return session.stdout.readline() == b"ping\n"


def test_a_firewall_drops_new_connections_and_lets_replies_in(sandbox, connected):
    box = sandbox(2)
    n1, n2 = box.hosts
    session = connected(box, "n2")
    n2.firewall()
    assert [knock(None, n2), knock(n1, n2), knock(n2, n1), knock(n2, n2)] == ["silent"] * 2 + ["open"] * 2
    assert echoes(session)
    n2.open_firewall()
    assert knock(n1, n2) == "open"


def test_a_firewall_can_choose_ports_and_sources(sandbox):
    n1, n2, n3 = sandbox(3).hosts
    n1.firewall(allow=[22, range(5000, 5002)], against="peers")
    assert [knock(n2, n1, port) for port in (22, 5001, 5002)] == ["open", "refused", "silent"]
    assert knock(None, n1, 5002) == "refused"
    n2.firewall(22, against="launcher", reject=True)
    assert [knock(None, n2), knock(n1, n2)] == ["refused", "open"]
    n3.firewall(against=[n2], outbound=True, reject=True)
    assert [knock(n3, n2), knock(n3, n1), knock(n2, n3)] == ["refused", "open", "open"]
    for options in ({"ports": 70000}, {"allow": []}, {"against": "n2"}):
        with pytest.raises(BadInput):
            n1.firewall(**options)


def test_a_firewall_can_cut_open_connections(sandbox, connected):
    box = sandbox(1)
    session = connected(box, "n1")
    box["n1"].firewall(22, established=True, reject=True)
    assert not echoes(session)


def test_a_pulled_cable_silences_a_host_and_ends_nothing(sandbox, connected):
    box = sandbox(2)
    n1, n2 = box.hosts
    session = connected(box, "n2")
    n2.pull_cable()
    assert [knock(None, n2), knock(n2, n1)] == ["silent", "silent"]
    assert [found.argv for found in n2.processes()] == [("cat",)]
    n2.plug_cable()
    assert echoes(session)


def test_a_power_cut_tells_nobody_and_keeps_the_disk_and_the_key(sandbox, connected):
    box = sandbox(1)
    (host,) = box.hosts
    box.write("/srv/kept", "kept")
    boot_id = host.read("/proc/sys/kernel/random/boot_id")
    session = connected(box, "n1")
    host.power_off()
    assert knock(None, host) == "silent"
    assert session.poll() is None
    assert host.processes() == []
    with pytest.raises(SandboxError, match="n1 is switched off"):
        host.run("true")
    host.power_on()
    assert host.processes() == []
    assert ssh(box, "n1", "cat /srv/kept").stdout == "kept"
    assert host.read("/proc/sys/kernel/random/boot_id") != boot_id


def test_connections_can_be_dropped_or_refused(sandbox, connected):
    box = sandbox(1)
    (host,) = box.hosts
    dropped = connected(box, "n1")
    host.drop_ssh_connections()
    assert dropped.wait(30) == 255
    kept = connected(box, "n1")
    host.stop_sshd()
    assert knock(None, host) == "refused"
    assert echoes(kept)
    host.start_sshd()
    wait_until(lambda: knock(None, host) == "open")


def test_a_changed_host_key_is_noticed(sandbox):
    box = sandbox(1)
    box["n1"].change_host_key()
    assert "IDENTIFICATION HAS CHANGED" in ssh(box, "n1", "true").stderr


def test_a_docker_bridge_a_small_disk_and_another_name(sandbox):
    box = sandbox(1)
    (host,) = box.hosts
    host.add_docker_bridge()
    host.limit_folder("/dev/shm", "1m")
    host.set_hostname("ip-10-0-0-1")
    done = ssh(box, "n1", "hostname; ip -brief address show up; head -c 2M /dev/zero >/dev/shm/big")
    assert done.stdout.startswith("ip-10-0-0-1\n")
    assert "172.17.0.1/16" in done.stdout
    assert "No space left on device" in done.stderr
