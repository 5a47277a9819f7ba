"""We read an SSH configuration as OpenSSH does: `ssh -G` is the judge."""

import socket
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prefect_horovod.model.errors import BadInput
from prefect_horovod.model.host import Host, SSHSettings
from prefect_horovod.ssh import config as ssh_config
from prefect_horovod.ssh.config import SSHConfig, destination

BLOCKS = [
    "Host *",
    "Host gpu1 gpu2",
    "host gpu? !gpu2",
    "Host=*.lab",
    'Host "gpu1" # the first',
    "Match all",
    "Match final",
    "Match host *.lab,gpu2 user ada",
    "Match !originalhost gpu1",
    "Match final host gpu1.lab",
    'Match exec "test %n = gpu2"',
    "Include {folder}/*.conf",
]
LINES = [
    "HostName %h.lab",
    "Hostname 10.0.0.7",
    "  User ada",
    "\tuser = 'grace h'",
    "User DOMAIN\\bob",
    "Port 2222 # it's not 22",
    "Port=12345",
    "IdentityFile /keys/a",
    'IdentityFile "/my keys/b#1"',
    "ProxyJump gate",
    "ProxyCommand=ssh -W '%h:%p' gate",
    "ProxyCommand none",
    "StrictHostKeyChecking accept-new",
    "ServerAliveInterval 30",
    "# Port 1",
    "",
]


def resolve(name, **given):
    ssh = SSHSettings(**given)
    return destination(Host(name=name), ssh, SSHConfig(ssh.config_file))


def test_we_agree_with_openssh(tmp_path):
    config = tmp_path / "config"
    (tmp_path / "a.conf").write_text("Port 7\nHost gpu2\n  User included\n")
    (tmp_path / "b.conf").write_text("IdentityFile /keys/included\nHost nobody\n")

    @settings(max_examples=150)
    @given(
        st.lists(st.sampled_from(BLOCKS + LINES * 2), min_size=4, max_size=14),
        st.sampled_from(["gpu1", "gpu2"]),
    )
    def agree(lines, name):
        config.write_text("\n".join([*lines, "Host *", "IdentityFile /last"]).format(folder=tmp_path))
        theirs = {}
        for line in subprocess.check_output(["ssh", "-TGF", config, name], text=True).splitlines():
            theirs.setdefault(line.partition(" ")[0], []).append(line.partition(" ")[2])
        ours = SSHConfig(str(config)).look_up(name, None, None)
        assert [ours.address, ours.user, str(ours.port)] == theirs["hostname"] + theirs["user"] + theirs[
            "port"
        ]
        assert ours.values["identityfile"] == theirs["identityfile"]
        for keyword in ("proxyjump", "proxycommand"):
            assert [ours.get(keyword)] == theirs.get(keyword, [""])

    agree()


def test_a_host_overrules_the_settings_which_overrule_the_users_file_and_then_the_systems(dot_ssh):
    (dot_ssh / "config").write_text("Include more\nProxyCommand nc %h %p\nConnectTimeout 9")
    (dot_ssh / "more").write_text("User ada\nUserKnownHostsFile ~/.ssh/%r@%h")
    with open(ssh_config.SYSTEM_FILE, "w") as system:
        system.write("User nobody\nPort 2222")
    to = resolve("n1")
    assert (to.user, to.port, to.connect_timeout, to.proxy_command) == ("ada", 2222, 9, "nc n1 2222")
    assert to.known_hosts[0] == f"{dot_ssh}/ada@n1"
    to = resolve("n1", user="grace", port=22, connect_timeout=6, jump_host="me@[::1]:23")
    assert (to.user, to.port, to.connect_timeout, to.proxy_command) == ("grace", 22, 6, "")
    assert (to.jump.user, to.jump.address, to.jump.port) == ("me", "::1", 23)
    to = destination(Host(name="n1", user="own", port=7), SSHSettings(user="grace", port=22), SSHConfig(None))
    assert (to.user, to.port) == ("own", 7)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "latin-1"])
def test_a_file_from_windows_reads_like_a_clean_one(dot_ssh, encoding):
    (dot_ssh / "config").write_bytes(
        "Host n2\r\n Port 2\r\n# café\r\nHost n1\r\n Port 1\r\n".encode(encoding)
    )
    assert [resolve(name).port for name in ("n1", "n2", "n3")] == [1, 2, 22]


def test_a_short_name_is_made_canonical(dot_ssh, monkeypatch):
    def dns(name, port):
        if name != "n1.b.lab.":
            raise socket.gaierror

    monkeypatch.setattr(socket, "getaddrinfo", dns)
    (dot_ssh / "config").write_text(
        "CanonicalizeHostname yes\nCanonicalDomains a.lab b.lab\nHost *.lab\nPort 7"
    )
    assert [(to.address, to.port) for to in map(resolve, ("n1", "n2"))] == [("n1.b.lab", 7), ("n2", 22)]


@pytest.mark.parametrize(
    ("text", "given", "problem"),
    [
        ("Port twenty", {}, "port 'twenty' for n1: give a number"),
        ("Port 70000", {}, "port 70000 for n1"),
        ("Include config", {}, "includes itself"),
        ("ELF\0\0\1", {}, "is not text"),
        ("", {"config_file": "/no/such/file"}, "/no/such/file doesn't exist"),
        ("", {"jump_host": "-oProxyCommand=x"}, r"not of the form \[user@\]host"),
        ("", {"jump_host": "gate:ssh"}, "not of the form"),
    ],
)
def test_what_cant_be_used_is_bad_input(dot_ssh, text, given, problem):
    (dot_ssh / "config").write_text(text)
    with pytest.raises(BadInput, match=problem):
        resolve("n1", **given)
