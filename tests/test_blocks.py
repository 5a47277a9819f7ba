import json

import asyncssh
import pytest
from pydantic import ValidationError
from support.api import Api

from prefect_horovod.blocks import Cluster
from prefect_horovod.hosts import DiscoveryCommand, EC2Instances, HostFile, HostList, SchedulerHosts
from prefect_horovod.model.host import SSHSettings

SECRETS = {"private_key": "key-9f3a", "passphrase": "phrase-77b1", "password": "word-c0de"}


async def test_it_provisions_its_hosts_with_the_rest_as_spares():
    allocation = await Cluster(source="n[1-3]:8", count=2, spares="s1", ssh={"port": 2222}).provision()
    assert [(host.name, host.slots) for host in allocation.hosts] == [("n1", 8), ("n2", 8)]
    assert [host.name for host in allocation.spares] == ["n3", "s1"]
    assert allocation.ssh.port == 2222


def test_a_misplaced_secret_is_refused_and_not_repeated():
    with pytest.raises(ValidationError, match=r"ssh=SSHSettings\(password=") as refusal:
        Cluster(source="n1", password="word-c0de")
    assert "word-c0de" not in str(refusal.value)


@pytest.mark.parametrize("line_end", ["", " "])
@pytest.mark.parametrize(
    ("form", "passphrase"),
    [("openssh", None), ("pkcs8-pem", None), ("pkcs1-pem", "phrase"), ("pkcs8-pem", "p")],
)
def test_a_key_that_lost_its_line_ends_in_the_form_still_loads(form, passphrase, line_end):
    key = asyncssh.generate_private_key("ecdsa-sha2-nistp256")
    pasted = key.export_private_key(form, passphrase).decode().replace("\n", line_end)
    mended = Cluster(source="n1", ssh={"private_key": pasted}).ssh.private_key.get_secret_value()
    assert asyncssh.import_private_key(mended, passphrase).public_data == key.public_data


@pytest.mark.parametrize(
    "source",
    [
        HostList(hosts="a:4"),
        HostFile(path="/etc/hostfile"),
        SchedulerHosts(),
        DiscoveryCommand(command="echo a"),
        EC2Instances(tags={"team": "nlp"}),
    ],
    ids=lambda source: source.kind,
)
def test_it_loads_as_it_was_saved(prefect_server, source):
    saved = Cluster(source=source, ssh=SSHSettings(user="me", **SECRETS), count=4)
    saved.save(f"round-trip-{source.kind}")
    loaded = Cluster.load(f"round-trip-{source.kind}")
    assert (loaded.source, loaded.ssh, loaded.count) == (source, saved.ssh, 4)


def test_its_secrets_are_in_neither_its_repr_nor_what_the_ui_reads(prefect_server):
    cluster = Cluster(source="n1", ssh=SSHSettings(user="someone", **SECRETS))
    document = json.dumps(Api(prefect_server).get(f"/block_documents/{cluster.save('with-secrets')}"))
    for text in (document, repr(cluster), cluster.model_dump_json()):
        assert "someone" in text
        assert not [secret for secret in SECRETS.values() if secret in text]
