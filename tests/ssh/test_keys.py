"""Each way to prove who we are, against a real sshd."""

import os
import shutil
import socket
import subprocess

import pytest
from support.logins import configure, log_in, new_key, public, refusal, ssh_keygen

from prefect_horovod.model.errors import BadInput
from prefect_horovod.model.host import Host, SSHSettings
from prefect_horovod.remote.pool import ConnectionPool
from prefect_horovod.ssh import keys
from prefect_horovod.testing import wait_until

pytestmark = pytest.mark.usefixtures("at_home")


@pytest.fixture
def authorize(box):
    """Replaces n1's authorized keys."""
    return lambda line: box["n1"].write(".ssh/authorized_keys", line, 0o600)


@pytest.fixture
def key(dot_ssh, authorize):
    """One that n1 takes, under a name that nothing looks for."""
    authorize(public(new_key(dot_ssh / "cluster")))
    return dot_ssh / "cluster"


@pytest.fixture
def ssh_add(tmp_path, monkeypatch):
    path = tmp_path / "agent"
    with subprocess.Popen(["ssh-agent", "-D", "-a", path], stdout=subprocess.PIPE) as agent:
        agent.stdout.readline()
        wait_until(path.exists)
        monkeypatch.setenv("SSH_AUTH_SOCK", str(path))
        yield lambda *files: subprocess.run(["ssh-add", "-q", *files], check=True)
        agent.terminate()


def lock(key):
    ssh_keygen("-p", "-a", 1, "-N", "open sesame", "-f", key)


def certify(key, authority, validity="+1h"):
    ssh_keygen("-s", authority, "-I", "test", "-n", "root", "-V", validity, f"{key}.pub")


@pytest.mark.parametrize(
    ("name", "options"),
    [("id_ed25519", []), ("id_ecdsa", ["-t", "ecdsa"]), ("id_rsa", ["-t", "rsa", "-b", 2048, "-m", "PEM"])],
)
async def test_a_default_key_needs_no_setting(dot_ssh, authorize, name, options):
    authorize(public(new_key(dot_ssh / name, *options)))
    assert await log_in("n1") == []


async def test_a_key_is_named_by_a_setting_or_by_the_configuration(dot_ssh, key):
    assert await log_in("n1", key_file="~/.ssh/cluster") == []
    configure(dot_ssh, "IdentityFile ~/.ssh/missing\nIdentityFile %d/.ssh/cluster")
    assert await log_in("n1") == []


async def test_a_pasted_key_works_whatever_became_of_its_line_ends(key):
    for line_end in ("\n", "\r\n", " ", "", "\\n", "\n    "):
        assert await log_in("n1", private_key=key.read_text().strip().replace("\n", line_end)) == []


async def test_a_locked_key_needs_its_passphrase(key):
    lock(key)
    assert await log_in("n1", key_file=str(key), passphrase="open sesame") == []
    assert await log_in("n1", private_key=key.read_text(), passphrase="open sesame") == []
    with pytest.raises(BadInput, match="cluster is locked: give its passphrase"):
        await log_in("n1", key_file=str(key))
    with pytest.raises(BadInput, match="doesn't open with the passphrase"):
        await log_in("n1", key_file=str(key), passphrase="wrong")


async def test_a_key_that_cant_be_used_is_bad_input(key):
    for settings, problem in [
        ({"key_file": f"{key}.typo"}, "typo is missing"),
        ({"key_file": f"{key}.pub"}, "is not a private key"),
        ({"private_key": "hunter2"}, "^the SSH key private_key is not a private key [^2]*$"),
        ({"key_file": key.read_text()}, "^key_file takes a path: give a key's text as private_key$"),
    ]:
        with pytest.raises(BadInput, match=problem):
            await log_in("n1", **settings)


async def test_a_refusal_says_what_was_offered_and_what_was_passed_over(dot_ssh, key):
    assert "There is no key to log in to n1" in (await refusal("n1")).summary
    new_key(dot_ssh / "id_ed25519")
    lock(key.rename(dot_ssh / "id_ecdsa"))
    cause = await refusal("n1")
    assert (cause.category, cause.hosts) == ("ssh", ["n1"])
    assert "refused our key for the user root" in cause.summary
    assert f"We offered {dot_ssh}/id_ed25519." in cause.fix
    assert "id_ecdsa is locked" in cause.fix


async def test_the_agent_holds_the_key(key, ssh_add, dot_ssh, monkeypatch):
    ssh_add(key)
    lock(key)
    assert await log_in("n1") == []
    assert await log_in("n1", key_file=str(key)) == []
    configure(dot_ssh, f"IdentityAgent {os.environ['SSH_AUTH_SOCK']}")
    monkeypatch.delenv("SSH_AUTH_SOCK")
    assert await log_in("n1") == []


async def test_a_crowded_agent_doesnt_use_up_the_tries_of_a_named_key(key, ssh_add, dot_ssh):
    ssh_add(*(new_key(dot_ssh / f"other{number}") for number in range(7)), key)
    assert "too many keys" in (await refusal("n1")).summary
    assert await log_in("n1", key_file=str(key)) == []
    key.unlink()
    configure(dot_ssh, "IdentityFile ~/.ssh/cluster.pub")
    assert await log_in("n1") == []


async def test_identities_only_keeps_the_agents_other_keys_back(key, ssh_add, dot_ssh):
    ssh_add(key)
    configure(dot_ssh, f"IdentitiesOnly yes\nIdentityFile {new_key(dot_ssh / 'other')}")
    assert "refused our key" in (await refusal("n1")).summary


async def test_an_agent_that_is_gone_or_hangs_is_passed_over(key, tmp_path, monkeypatch):
    monkeypatch.setattr(keys, "_AGENT_TIMEOUT", 0.1)
    monkeypatch.setenv("SSH_AUTH_SOCK", str(tmp_path / "agent"))
    assert "agent doesn't answer" in (await refusal("n1")).fix
    with socket.socket(socket.AF_UNIX) as deaf:
        deaf.bind(str(tmp_path / "agent"))
        deaf.listen()
        assert await log_in("n1", key_file=str(key)) == []


@pytest.mark.parametrize("kind", [["-t", "ed25519"], ["-t", "rsa", "-b", 2048]], ids=["ed25519", "rsa"])
async def test_a_certificate_lies_beside_the_key_or_in_the_agent_or_is_named(
    dot_ssh, authorize, ssh_add, kind
):
    key, authority = new_key(dot_ssh / "mine", *kind), new_key(dot_ssh / "authority")
    authorize(f"cert-authority {public(authority)}")
    assert await refusal("n1", key_file=str(key))
    certify(key, authority)
    assert await log_in("n1", key_file=str(key)) == []
    ssh_add(key)
    assert await log_in("n1") == []
    shutil.move(f"{key}-cert.pub", dot_ssh / "issued")
    ssh_add("-D")
    ssh_add(key)
    assert await refusal("n1")
    configure(dot_ssh, "CertificateFile ~/.ssh/issued")
    assert await log_in("n1") == []


async def test_a_renewed_certificate_is_used_for_the_next_connection(dot_ssh, authorize):
    key, authority = new_key(dot_ssh / "id_ed25519"), new_key(dot_ssh / "authority")
    authorize(f"cert-authority {public(authority)}")
    certify(key, authority, "-2h:-1h")
    async with ConnectionPool(SSHSettings()) as pool:
        assert (await pool.connect([Host(name="n1")])).errors
        certify(key, authority)
        assert not (await pool.connect([Host(name="n1")], wait=0)).errors


async def test_a_password(sandbox):
    box = sandbox(
        1, user="trainer", sshd_options={"PasswordAuthentication": "yes", "PubkeyAuthentication": "no"}
    )
    box["n1"].run(["chpasswd", "-c", "SHA256"], input="trainer:open sesame", root=True)
    assert await log_in("n1", like=box.ssh, password="open sesame") == []
    cause = await refusal("n1", like=box.ssh, password="close sesame")
    assert "refused our password for the user trainer" in cause.summary
    assert "sesame" not in cause.model_dump_json()
