"""Starting the agent whatever the log-in is like, and what becomes of requests when a connection fails."""

import ast
import asyncio
import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest
from support.logins import log_in, refusal

import prefect_horovod
from prefect_horovod.agent import protocol
from prefect_horovod.model.errors import BadInput
from prefect_horovod.model.host import Host, SSHSettings
from prefect_horovod.model.job import Job
from prefect_horovod.remote import connection as connection_module
from prefect_horovod.remote.errors import NoAnswer, RequestRefused, cause_of
from prefect_horovod.remote.pool import ConnectionPool
from prefect_horovod.testing import wait_until

NOISE = "echo 'Welcome to n1'; echo 'quota: 99%' >&2; head -c 100000 /dev/urandom; printf 'no line end'"
ODD_FOLDER = """my python's "bin" $(touch ran) `touch ran`; é"""


@pytest.fixture(scope="module")
def box(module_sandbox):
    return module_sandbox(1, user="trainer", ssh_port=12345, sshd_options={"Banner": "/etc/hosts"})


@pytest.fixture
def n1(box):
    yield box["n1"]
    box["n1"].plug_cable()
    box["n1"].run("rm -f .bashrc; usermod -s /bin/bash trainer", root=True)


@pytest.fixture
async def connection(box, n1):
    async with ConnectionPool(box.ssh) as pool:
        yield (await pool.connect([Host(name="n1")])).values["n1"]


def slow_request(connection):
    return asyncio.create_task(connection.prepare_environment("slow", Job(["true"], setup="sleep 600")))


async def until(condition):
    await asyncio.to_thread(wait_until, condition)


def is_sleeping(host):
    return ("sleep", "600") in [process.argv for process in host.processes()]


@pytest.mark.parametrize(
    ("shell", "start_up_file"),
    [
        ("bash", ".bashrc"),
        ("dash", None),
        ("zsh", ".zshenv"),
        ("tcsh", ".tcshrc"),
        ("fish", ".config/fish/config.fish"),
    ],
)
async def test_any_shell_with_any_noise_and_any_path_to_python(box, n1, shell, start_up_file):
    n1.run(f"usermod -s $(command -v {shell}) trainer", root=True)
    n1.write("noise", NOISE)
    if start_up_file:
        n1.write(start_up_file, "sh ~/noise\n")
    n1.write(f"{ODD_FOLDER}/python", '#!/bin/sh\nexec python3 "$@"')
    assert await log_in("n1", like=box.ssh) == []
    assert await log_in("n1", like=box.ssh, python=f"~/{ODD_FOLDER}/python") == []
    assert n1.run("test -e ran", check=False).returncode


async def test_a_host_describes_itself(connection, n1):
    machine = connection.machine
    assert (machine.hostname, machine.ssh_address, machine.ssh_port) == ("n1", n1.address, 12345)
    assert [(each.name, each.address) for each in machine.interfaces] == [
        ("lo", "127.0.0.1"),
        ("eth0", n1.address),
    ]
    connection.drop()
    n1.power_off()
    n1.power_on()
    await connection.connect()
    assert connection.machine.identity == machine.identity
    assert connection.machine.instance != machine.instance


@pytest.mark.parametrize(
    ("bashrc", "category", "words"),
    [
        ("""echo 'Please login as the user "ubuntu".'; exit 1""", "ssh", 'as the user "ubuntu"'),
        ("PATH=/nowhere", "toolchain", "has no Python 3.6 or later"),
        ("exec bash", "ssh", "couldn't run a command there"),
        ("read -r answer; read -r another", "ssh", "couldn't run a command there"),
        ("sleep 600", "ssh", "nothing came"),
    ],
)
async def test_a_log_in_that_cant_start_the_agent(box, n1, monkeypatch, bashrc, category, words):
    if "sleep" in bashrc or "read" in bashrc:
        monkeypatch.setattr("prefect_horovod.remote.transport.AGENT_TIMEOUT", 1)
    n1.write(".bashrc", bashrc)
    cause = await refusal("n1", like=box.ssh, python="python3")
    assert (cause.category, cause.hosts) == (category, ["n1"])
    assert words in cause.summary
    n1.power_off()
    n1.power_on()


async def test_a_slow_request_holds_up_no_other_and_a_dropped_connection_ends_it(connection, n1):
    slow = slow_request(connection)
    await until(lambda: is_sleeping(n1))
    await connection.call(protocol.Ping())
    n1.drop_ssh_connections()
    with pytest.raises(NoAnswer, match="lost"):
        await slow
    with pytest.raises(NoAnswer, match="closed"):
        await connection.call(protocol.Ping())
    await until(lambda: not n1.processes())
    await asyncio.gather(connection.connect(), connection.connect())
    assert (connection.is_up, connection.logins) == (True, 2)


async def test_a_late_answer_is_dropped_and_the_connection_goes_on(connection, n1):
    n1.pull_cable()
    with pytest.raises(NoAnswer, match=r"no answer in 0\.1 s"):
        await connection.call(protocol.ListJobs(), 0.1)
    n1.plug_cable()
    assert await connection.call(protocol.Ping()) is None


async def test_a_connection_that_died_without_a_word_is_noticed(connection, n1, monkeypatch):
    monkeypatch.setattr(connection_module, "_PING_TIMEOUT", 0.2)
    connection.ping_every = 0.1
    slow = slow_request(connection)
    n1.pull_cable()
    with pytest.raises(NoAnswer, match="lost"):
        await slow
    assert not connection.is_up


async def test_a_refusal_becomes_a_cause_and_a_bug_doesnt_end_the_agent(connection):
    with pytest.raises(RequestRefused) as refused:
        await connection.prepare_environment("job", Job(["true"], workdir="/no/such"))
    cause = cause_of(refused.value, ["n1", "n2"])
    assert str(cause) == "toolchain: On n[1-2], the working directory /no/such doesn't exist."
    with pytest.raises(RequestRefused, match="Connect: OverflowError"):
        await connection.call(protocol.Connect(targets=[("127.0.0.1", -1)], timeout=1))
    await connection.prepare_environment("job", Job(["true"]))
    assert (await connection.call(protocol.DescribeEnvironment(environment="job"))).workdir == "/home/trainer"


async def test_localhost_needs_no_ssh():
    async with ConnectionPool(SSHSettings(key_file="/no/such/key")) as pool:
        connection = (await pool.connect([Host(name="localhost")])).values["localhost"]
    assert (connection.machine.hostname, connection.machine.ssh_port) == (os.uname().nodename, None)


@pytest.mark.parametrize(("hard", "soft"), [(4096, 556), (400, 400), (300, None)])
async def test_the_limit_on_open_files_is_raised_or_named(monkeypatch, hard, soft):
    limits = [(64, hard)]
    monkeypatch.setattr(resource, "getrlimit", lambda _: limits[-1])
    monkeypatch.setattr(resource, "setrlimit", lambda _, new: limits.append(new))
    async with ConnectionPool(SSHSettings()) as pool:
        for number in range(100):
            pool.connection(Host(name=f"n{number}"))
        if soft:
            await pool.connect([])
            assert limits[-1] == (soft, hard)
        else:
            with pytest.raises(BadInput, match=r"need 356 open files .* is 300"):
                await pool.connect([])


def test_asyncssh_is_imported_only_where_its_warnings_are_silenced():
    package = Path(prefect_horovod.__file__).parent
    importers = {
        path.parent.name
        for path in package.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Import | ast.ImportFrom) and "asyncssh" in ast.unparse(node)
    }
    assert importers == {"ssh"}


def test_a_log_in_prints_no_warning_even_in_development_mode(box):
    script = Path(__file__).with_name("quiet_log_in.py")
    done = subprocess.run(
        [sys.executable, "-Xdev", script, box.ssh.config_file], capture_output=True, text=True
    )
    assert (done.stdout, done.stderr) == ("['localhost', 'n1']\n", "")
