"""Two hosts that the tests of a file share, and a home folder of each test's own for the launcher."""

import shutil

import pytest

from prefect_horovod.ssh import config as ssh_config


@pytest.fixture(scope="module")
def box(module_sandbox):
    return module_sandbox(2)


@pytest.fixture(autouse=True)
def dot_ssh(tmp_path, monkeypatch):
    """The launcher's empty ~/.ssh. The machine's own configuration is out of the way."""
    folder = tmp_path / "home/.ssh"
    folder.mkdir(parents=True)
    monkeypatch.setenv("HOME", str(folder.parent))
    monkeypatch.setattr(ssh_config, "SYSTEM_FILE", str(tmp_path / "ssh_config"))
    return folder


@pytest.fixture
def at_home(box, dot_ssh):
    """A ~/.ssh with the hosts' addresses and host keys, and no key of ours."""
    shutil.copy(box.home / ".ssh/known_hosts", dot_ssh)
    aliases = "".join(f"Host {host.name}\n  HostName {host.address}\n" for host in box.hosts)
    (dot_ssh / "config").write_text(aliases + "Host *\n  User root\n")
    return dot_ssh
