"""Host keys are verified, against a real sshd. OpenSSH's tools check what we write and what we advise."""

import shutil
import subprocess

import pytest
from support.logins import configure, log_in, new_key, public, refusal, ssh_keygen

from prefect_horovod.model.host import Host, SSHSettings
from prefect_horovod.remote.pool import ConnectionPool
from prefect_horovod.testing.image import HOST_KEY


@pytest.fixture(scope="module")
def box(module_sandbox):
    return module_sandbox(2, ssh_port=12345)


@pytest.fixture(autouse=True)
def known_hosts(box, at_home):
    """It doesn't exist yet."""
    shutil.copy(box.ssh.key_file, at_home)
    configure(at_home, "Port 12345")
    (at_home / "known_hosts").unlink()
    return at_home / "known_hosts"


@pytest.fixture
def stranger(dot_ssh):
    return public(new_key(dot_ssh / "stranger"))


def entry(host):
    return f"[{host.address}]:12345"


def fingerprint(host):
    return host.run(["ssh-keygen", "-lf", HOST_KEY]).stdout.split()[1]


async def test_an_unknown_key_is_shown_with_the_way_to_accept_it(box, known_hosts):
    causes = await log_in("n1", "n2")
    for host, cause in zip(box.hosts, causes, strict=True):
        assert (cause.category, cause.hosts) == ("ssh", [host.name])
        assert f"unknown: ssh-ed25519 {fingerprint(host)}" in cause.summary
        assert "--host-keys accept-new" in cause.fix
    assert not known_hosts.exists()


async def test_accept_new_keeps_each_key_once_and_where_openssh_finds_it(box, known_hosts):
    known_hosts.write_text("# a last line with no end")
    assert await log_in("n1", "n2", box["n1"].address, host_keys="accept-new") == []
    assert len(known_hosts.read_text().splitlines()) == 3
    assert box["n2"].host_key in subprocess.getoutput(f"ssh-keygen -f {known_hosts} -F {entry(box['n2'])}")
    assert await log_in("n1", "n2") == []


async def test_the_configuration_can_accept_new_keys_and_the_setting_overrules_it(dot_ssh, known_hosts):
    configure(dot_ssh, "StrictHostKeyChecking no\nUserKnownHostsFile /dev/null")
    assert await log_in("n1") == []
    assert "unknown" in (await refusal("n1", host_keys="strict")).summary
    assert not known_hosts.exists()


@pytest.mark.parametrize("kind", ["ed25519", "ecdsa"])
async def test_a_changed_key_is_refused_at_once_and_the_fix_works(box, dot_ssh, known_hosts, kind):
    known_hosts.write_text(f"{entry(box['n1'])} {public(new_key(dot_ssh / 'old', '-t', kind))}")
    ssh_keygen("-H", "-f", known_hosts)
    async with ConnectionPool(SSHSettings(host_keys="accept-new", boot_timeout=1000)) as pool:
        cause = (await pool.connect([Host(name="n1")])).errors["n1"].cause
        assert f"has changed: it is now ssh-ed25519 {fingerprint(box['n1'])}" in cause.summary
        subprocess.run(cause.fix.partition("old key: ")[2], shell=True, check=True, capture_output=True)
        assert not (await pool.connect([Host(name="n1")])).errors


async def test_the_key_of_port_22_vouches_for_another_port_but_never_condemns_it(box, known_hosts, stranger):
    known_hosts.write_text(f"{box['n1'].address} {box['n1'].host_key}\n{box['n2'].address} {stranger}")
    cause = await refusal("n1", "n2")
    assert "key of n2 is unknown" in cause.summary


async def test_a_revoked_key_is_refused(box, known_hosts):
    known_hosts.write_text(f"@revoked * {box['n1'].host_key}")
    assert "host key is revoked" in (await refusal("n1", host_keys="accept-new")).summary


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
async def test_a_file_from_windows_with_broken_lines_reads_like_a_clean_one(box, known_hosts, encoding):
    lines = [f"{entry(box['n1'])} {box['n1'].host_key} café", "half", "@what a b", "|1|a|b ssh-rsa AAAA"]
    known_hosts.write_bytes("\r\n".join(lines).encode(encoding))
    assert await log_in("n1") == []


async def test_an_instances_key_is_kept_under_its_id_and_not_its_address(box, known_hosts, stranger):
    n1, n2 = box.hosts
    known_hosts.write_text(f"{entry(n1)} {stranger}{entry(n2)} {n2.host_key}\n")
    assert await log_in(Host(name="n1", instance_id="i-01"), host_keys="accept-new") == []
    assert await log_in(Host(name="n1", instance_id="i-01"), Host(name="n2", instance_id="i-02")) == []
    assert known_hosts.read_text().splitlines()[2:] == [f"i-01 {n1.host_key}", f"i-02 {n2.host_key}"]
    cause = await refusal(Host(name="n2", instance_id="i-01"), host_keys="accept-new")
    assert "has changed" in cause.summary
    assert cause.fix.endswith("-R i-01")


async def test_an_alias_names_the_key(box, dot_ssh, known_hosts):
    known_hosts.write_text(f"head {box['n1'].host_key}")
    configure(dot_ssh, "HostKeyAlias head")
    assert "key of n2 has changed" in (await refusal("n1", "n2")).summary


async def test_host_certificates(sandbox, dot_ssh, known_hosts, stranger):
    box = sandbox(2, sshd_options={"HostCertificate": f"{HOST_KEY}-cert.pub"})
    authority = new_key(dot_ssh / "authority")
    for host, validity in zip(box.hosts, ["+1h", "-2h:-1h"], strict=True):
        (dot_ssh / "host.pub").write_text(host.host_key)
        ssh_keygen(
            "-s", authority, "-h", "-I", "test", "-n", host.address, "-V", validity, dot_ssh / "host.pub"
        )
        host.copy(dot_ssh / "host-cert.pub", f"{HOST_KEY}-cert.pub")
        host.stop_sshd()
        host.start_sshd()
    settings = {"like": box.ssh, "known_hosts": str(known_hosts)}
    known_hosts.write_text(f"@cert-authority * {public(authority)}")
    assert "key of n2 is refused: certificate expired" in (await refusal("n1", "n2", **settings)).summary
    assert await log_in(Host(name="n1", instance_id="i-01"), **settings) == []
    # Where the authority is not ours, the bare key counts.
    for text in ("", f"@cert-authority * {stranger}"):
        known_hosts.write_text(text)
        assert fingerprint(box["n1"]) in (await refusal("n1", **settings)).summary
        assert await log_in("n1", host_keys="accept-new", **settings) == []
