"""A wrong name or field fails mypy or the request. It never becomes a fact."""

import json
import re
import subprocess
import sys
import typing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prefect_horovod import Checks, Job, provision
from prefect_horovod.agent import protocol, stored
from prefect_horovod.agent.messages import BadMessage, Message, dump, parse, parse_stored
from prefect_horovod.agent.protocol import ErrorKind
from prefect_horovod.remote import channel
from prefect_horovod.remote.errors import RequestRefused
from prefect_horovod.run.api import check_hosts

REQUESTS = protocol.Request.__subclasses__()
LIMITS = {"files": 8, "threads": None, "locked": None, "free_pids": None, "root": False}


def values_of(kind):
    arguments = [values_of(each) for each in typing.get_args(kind)]
    if origin := typing.get_origin(kind):
        if origin in (list, dict):
            return (st.lists if origin is list else st.dictionaries)(*arguments, max_size=2)
        return st.tuples(*arguments) if origin is tuple else st.one_of(arguments)
    if issubclass(kind, Message):
        return st.builds(
            kind, **{name: values_of(each) for name, each in typing.get_type_hints(kind).items()}
        )
    return st.floats(allow_nan=False) if kind is float else st.from_type(kind)


@pytest.mark.parametrize("kind", REQUESTS, ids=lambda kind: kind.__name__)
@settings(max_examples=5)
@given(st.data())
def test_each_request_and_its_reply_arrive_as_they_were_sent(kind, data):
    for each in (kind, kind.reply_type()):
        sent = data.draw(values_of(each))
        text, blob = dump(sent)
        assert parse(each, json.loads(text), blob) == sent


def test_each_request_has_a_handler():
    import prefect_horovod.agent.server.main  # noqa: F401

    assert set(protocol.HANDLERS) == {kind.__name__ for kind in REQUESTS}


@pytest.mark.parametrize(
    ("limits", "words"),
    [
        ({**LIMITS, "open_files": 8}, "HostFacts.limits: Limits has no field open_files"),
        (
            {name: value for name, value in LIMITS.items() if name != "files"},
            "lacks, or has no field for: files",
        ),
        ({**LIMITS, "files": "8"}, "Limits.files: expected int, not str"),
        ({**LIMITS, "root": None}, "Limits.root: expected bool, not NoneType"),
        ([8], "expected dict, not list"),
    ],
)
def test_a_wrong_field_is_named(limits, words):
    with pytest.raises(BadMessage, match=re.escape(words)):
        parse(protocol.HostFacts, {"limits": limits})


def test_a_file_may_have_fields_of_a_later_release_and_lack_those_of_this_one():
    marker = parse_stored(stored.Marker, {"key": "k", "label": "l", "live": True, "later": 1})
    assert (marker.format, marker.live, marker.fenced) == (1, True, [])
    assert marker.fenced is not stored.Marker.fenced


def test_a_message_never_shows_its_values():
    spec = protocol.EnvironmentSpec(
        name="n", variables={"A": "hunter2"}, secret_names=[], plain_names=[], workdir=None
    )
    assert "hunter2" not in f"{spec} {spec!r} {[spec]}"


async def test_a_real_agent_refuses_what_it_does_not_know_and_goes_on(agent):
    connection, renamed = await agent(), protocol.RefuseIfBusy(key="job")
    vars(renamed)["job"] = vars(renamed).pop("key")
    wrong = {
        "no such request": type("Nonsense", (Message,), {})(),
        "RefuseIfBusy has no field job": renamed,
        f"speaks version {protocol.VERSION}": protocol.Hello(version=protocol.VERSION + 1, state_dir="/tmp"),
    }
    for words, request in wrong.items():
        with pytest.raises(RequestRefused, match=words) as refused:
            await connection.call(request)
        assert refused.value.kind is ErrorKind.PROTOCOL
    assert await connection.call(protocol.ListJobs()) == []


async def test_a_renamed_fact_fails_preflight(monkeypatch):
    read_reply = channel.read_reply

    def renaming(request, reply, blob):
        if isinstance(request, protocol.GatherFacts):
            limits = reply["value"]["limits"]
            limits["open_files"] = limits.pop("files")
        return read_reply(request, reply, blob)

    monkeypatch.setattr(channel, "read_reply", renaming)
    report = (await check_hosts(await provision("localhost"), Job(["true"]), Checks(), "key")).report
    assert "Limits has no field open_files" in report.cause.summary
    assert {outcome.check: outcome.status for outcome in report.outcomes}["limits"] == "unchecked"


TYPED = """
from prefect_horovod.agent import protocol
from prefect_horovod.remote.connection import AgentConnection

async def ask(connection: AgentConnection) -> None:
    print([job.epoch + 1 for job in await connection.call(protocol.ListJobs())])
    await connection.call(protocol.ListJob())  # attr-defined
    await connection.call(protocol.KillAll(job="key"))  # call-arg
    await connection.call(protocol.KillAll(key=1))  # arg-type
    print([job.owner for job in await connection.call(protocol.ListJobs())])  # attr-defined

@protocol.KillAll.handler
def right(session: object, request: protocol.KillAll) -> list[int]:
    return []

@protocol.KillAll.handler  # arg-type
def of_another_request(session: object, request: protocol.Ping) -> list[int]:
    return []

@protocol.KillAll.handler  # arg-type
def with_another_reply(session: object, request: protocol.KillAll) -> bool:
    return True
"""


@pytest.mark.slow
def test_mypy_refuses_a_wrong_request_field_reply_or_handler(tmp_path):
    (tmp_path / "typed.py").write_text(TYPED)
    command = [sys.executable, "-m", "mypy", "--config-file=", "typed.py"]
    said = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    lines = enumerate(TYPED.splitlines(), 1)
    expected = [(str(number), line.split("# ")[1]) for number, line in lines if "# " in line]
    assert re.findall(r"(?m)^typed.py:(\d+): error: .*\[([\w-]+)\]$", said) == expected, said
