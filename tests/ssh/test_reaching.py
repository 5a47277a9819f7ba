"""Reaching a host, directly or through others, and a message of its own for each way in which that fails."""

import asyncio
import contextlib
import shutil
import socket

import psutil
import pytest
from support.logins import configure, log_in, new_key, public, refusal

from prefect_horovod.model.errors import BadInput
from prefect_horovod.model.host import Host, SSHSettings
from prefect_horovod.remote.pool import ConnectionPool
from prefect_horovod.ssh import connector

QUICK = {"connect_timeout": 0.5}


@pytest.fixture(scope="module")
def box(module_sandbox):
    return module_sandbox(["n1", "n2", "gate", "inner"], sshd_options={"MaxStartups": 1})


@pytest.fixture(autouse=True)
def healthy(box, at_home):
    shutil.copy(box.ssh.key_file, at_home)
    yield
    for host in box.hosts:
        host.open_firewall()


@pytest.fixture
def hidden(box):
    """Only through the gate can the launcher reach the others."""
    for name in ("n1", "n2", "inner"):
        box[name].firewall(against="launcher", reject=True)


def logins(host):
    return host.read("/var/log/sshd.log").count("Accepted publickey")


def aliases(dot_ssh, host, count):
    configure(dot_ssh, f"Host alias*\n  HostName {host.address}")
    return [f"alias{number}" for number in range(count)]


@pytest.mark.parametrize("jump_host", [None, "gate"])
async def test_refused_and_dropped_are_told_apart(box, jump_host):
    box["n1"].firewall(reject=True)
    box["n2"].firewall()
    async with ConnectionPool(SSHSettings(jump_host=jump_host, connect_timeout=1.5)) as pool:
        answers = await pool.connect(Host(name=name) for name in ("n1", "n2", "inner"))
    refused, dropped = (error.cause for error in answers.errors.values())
    assert list(answers.values) == ["inner"]
    assert refused.summary == f"n1 ({box['n1'].address}) refused the connection on port 22."
    assert (dropped.category, dropped.hosts) == ("ssh", ["n2"])
    assert "a firewall drops the packets" in dropped.summary
    assert f"port 22 from {jump_host or 'the launcher'}" in dropped.fix


async def test_hosts_that_fail_alike_share_a_cause():
    cause = await refusal("n1", "n2", port=2222)
    assert (cause.summary, cause.hosts) == ("n[1-2] refused the connection on port 2222.", ["n1", "n2"])


async def test_a_name_that_doesnt_resolve_or_has_no_route(box):
    # No query leaves the machine: such a name is refused before DNS, and a sandbox host has none.
    assert "Could not resolve the name of a..b on the launcher" in (await refusal("a..b")).summary
    box["gate"].run(f"ip route add unreachable {box['n1'].address}")
    unknown, unrouted = await log_in("typo", "n1", jump_host="gate")
    box["gate"].run("ip route flush type unreachable")
    assert unknown.summary == "Could not resolve the name of typo on gate."
    assert unrouted.summary == f"There is no route from gate to n1 ({box['n1'].address})."


async def test_a_names_next_address_is_tried_when_the_first_is_silent(box, dot_ssh, monkeypatch):
    box["n1"].firewall()
    real = socket.getaddrinfo
    both = [found for name in ("n1", "n2") for found in real(box[name].address, 22)]
    monkeypatch.setattr(
        socket, "getaddrinfo", lambda name, *a, **k: both if name == "two" and not k else real(name, *a, **k)
    )
    assert await log_in("two", host_keys="accept-new", connect_timeout=2) == []


async def test_a_port_that_stays_silent_or_hangs_up(monkeypatch):
    monkeypatch.setattr(connector, "LOGIN_TIMEOUT", 0.5)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert "log-in stalled" in (await refusal("127.0.0.1", port=silent.getsockname()[1], **QUICK)).summary
    monkeypatch.setattr(connector, "LOGIN_TIMEOUT", 30)
    async with await asyncio.start_server(lambda _, writer: writer.close(), "127.0.0.1") as rude:
        port = rude.sockets[0].getsockname()[1]
        assert "closed the connection" in (await refusal("127.0.0.1", port=port, **QUICK)).summary


async def test_a_burst_gets_past_max_startups(box, dot_ssh):
    assert await log_in(*aliases(dot_ssh, box["n1"], 10)) == []
    assert "past MaxStartups" in box["n1"].read("/var/log/sshd.log")


@pytest.mark.usefixtures("hidden")
async def test_one_log_in_to_a_jump_host_carries_all_hosts(box, dot_ssh):
    assert await refusal("n1")
    before = logins(box["gate"])
    configure(dot_ssh, "ProxyJump gate")
    assert await log_in("n1", "n2", "inner") == []
    assert logins(box["gate"]) == before + 1


@pytest.mark.usefixtures("hidden")
async def test_a_chain_of_jump_hosts(box, dot_ssh):
    box["n1"].firewall(against=[box["gate"]], reject=True)
    assert await log_in("n1", jump_host=f"gate,root@{box['inner'].address}:22") == []
    configure(dot_ssh, "Host n1\n  ProxyJump inner\nHost inner\n  ProxyJump gate")
    assert await log_in("n1") == []
    configure(dot_ssh, "Host gate\n  ProxyJump n1")
    with pytest.raises(BadInput, match="circle: n1 via inner via gate via n1"):
        await log_in("n1")


async def test_a_jump_host_has_its_own_key_and_port(sandbox, dot_ssh):
    box = sandbox(["n1", "gate"], ssh_port=12345)
    box["gate"].write(".ssh/authorized_keys", public(new_key(dot_ssh / "gate")))
    configure(dot_ssh, f"Host {box['gate'].address}\n  IdentityFile ~/.ssh/gate")
    settings = {"key_file": box.ssh.key_file, "known_hosts": box.ssh.known_hosts, "port": 12345}
    assert await log_in(box["n1"].address, jump_host=f"{box['gate'].address}:12345", **settings) == []
    assert (
        "on port 22" in (await refusal(box["n1"].address, jump_host=box["gate"].address, **settings)).summary
    )


async def test_a_jump_host_that_fails_is_blamed_and_the_hosts_are_not(box, sandbox):
    box["gate"].firewall(reject=True)
    cause = await refusal("n1", "n2", jump_host="gate,inner")
    assert cause.hosts == ["gate"]
    assert cause.summary.startswith("The jump host failed. gate (")
    strict = sandbox(2, sshd_options={"AllowTcpForwarding": "no"})
    cause = await refusal("n2", like=strict.ssh, jump_host="n1")
    assert (cause.hosts, "AllowTcpForwarding" in cause.fix) == (["n1"], True)


async def test_a_jump_host_that_dropped_us_is_logged_in_to_again(box):
    async with ConnectionPool(SSHSettings(jump_host="gate")) as pool:
        connection = pool.connection(Host(name="n1"))
        await connection.connect()
        box["gate"].drop_ssh_connections()
        while connection.is_up:
            await asyncio.sleep(0.01)
        await connection.connect()
        assert (connection.machine.hostname, connection.logins) == ("n1", 2)


@pytest.mark.usefixtures("hidden")
async def test_proxy_commands_get_past_the_bastions_max_startups_and_are_ended(box, dot_ssh):
    ssh = f"ssh -F {box.ssh.config_file} -o KexAlgorithms=curve25519-sha256"
    names = ["n1", "n2", "inner", *aliases(dot_ssh, box["n1"], 2)]
    configure(dot_ssh, f"ProxyCommand={ssh} -W %h:%p $(echo gate)")
    assert await log_in(*names) == []
    assert "past MaxStartups" in box["gate"].read("/var/log/sshd.log")
    assert "ssh" not in [child.name() for child in psutil.Process().children()]


async def test_a_proxy_command_that_fails_is_quoted(dot_ssh):
    configure(dot_ssh, "ProxyCommand sh -c 'echo Your token has expired. >&2'")
    cause = await refusal("n1", "n2")
    assert cause.summary == "The ProxyCommand for n[1-2] failed: Your token has expired."


async def test_algorithms_that_only_openssh_has_are_passed_over(box, dot_ssh):
    configure(dot_ssh, "KexAlgorithms not-yet-invented,curve25519-*\nCiphers -chacha*,other\nMACs +umac-0")
    assert await log_in("n1") == []
    configure(dot_ssh, "Ciphers aes128-cbc")
    assert "No matching encryption algorithm" in (await refusal("n1")).summary


async def test_a_booting_host_is_waited_for_until_it_takes_our_key(sandbox):
    box = sandbox(1)
    (host,) = box.hosts
    host.run("mv .ssh/authorized_keys later")
    host.power_off()
    waiting = asyncio.create_task(log_in("n1", like=box.ssh, boot_timeout=120, **QUICK))
    await asyncio.sleep(0.6)
    await asyncio.to_thread(host.power_on)
    while "authenticating user root" not in host.read("/var/log/sshd.log"):
        await asyncio.sleep(0.1)
    host.run("mv later .ssh/authorized_keys")
    assert await waiting == []


async def test_the_wait_for_a_booting_host_ends():
    assert "refused" in (await refusal("n1", port=2222, boot_timeout=0.1)).summary


async def test_a_cancelled_log_in_leaves_nothing_open(box, dot_ssh):
    box["n2"].firewall()
    configure(dot_ssh, "Host n2\n  ProxyJump gate\nHost inner\n  ProxyCommand sleep 600")
    process = psutil.Process()
    before = process.num_fds(), process.children()
    for timeouts in (0.001, 0.01, 0.03, 0.1, 0.3):
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(log_in("n1", "n2", "inner"), timeouts)
        await asyncio.sleep(0.02)
        assert (process.num_fds(), process.children()) == before


async def test_a_log_in_that_is_cancelled_just_as_it_fails_is_cancelled(tmp_path):
    """Before Python 3.12, `wait_for` gives the failure instead, and whoever retries would go on for good."""
    (tmp_path / "config").touch()
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        ssh = SSHSettings(port=closed.getsockname()[1], config_file=str(tmp_path / "config"))
        ssh_connector, cancelled = connector.SshConnector(ssh), []
        for turns in range(300):
            logging_in = asyncio.create_task(ssh_connector.connect(Host(name="127.0.0.1")))
            for _ in range(turns):
                await asyncio.sleep(0)
            was_running = logging_in.cancel()
            await asyncio.gather(logging_in, return_exceptions=True)
            cancelled += [logging_in.cancelled()] * was_running
    assert set(cancelled) == {True}
