import asyncio
import os
import threading
from pathlib import Path

import psutil
import pytest
from pydantic import BaseModel, SecretStr, ValidationError

from prefect_horovod.hosts import (
    Allocation,
    AnyHostSource,
    DiscoveryCommand,
    EC2Instances,
    HostFile,
    HostList,
    HostSource,
    PythonSource,
    SchedulerHosts,
    provision,
)
from prefect_horovod.model.errors import BadInput, Failure
from prefect_horovod.model.host import Host, SSHSettings


class Rack(HostSource):
    size: int

    def list_hosts(self):
        return [Host(name=f"r{number}") for number in range(self.size)]


class Vault(Rack):
    token: SecretStr


def inventory(prefix):
    return [f"{prefix}[1-2]:4"]


class Holder(BaseModel):
    source: AnyHostSource


def calling(function, seconds=30):
    class Custom(HostSource):
        timeout: float = seconds

        def list_hosts(self):
            return function()

    return Custom()


def names(hosts):
    return [host.name for host in hosts]


async def until(condition):
    for _ in range(3000):
        if condition():
            return
        await asyncio.sleep(0.01)
    pytest.fail("the condition never held")


async def test_hosts_beyond_the_count_become_spares_before_the_named_ones():
    allocation = await provision("n[1-4]:8", count=2, spares="s1,n4:8", ssh=SSHSettings(port=2222))
    assert (names(allocation.hosts), names(allocation.spares)) == (["n1", "n2"], ["n3", "n4", "s1"])
    assert allocation.ssh.port == 2222


@pytest.mark.parametrize(
    ("source", "options", "reason"),
    [
        ("n[1-3]", {"spares": "n[2-4]"}, r"can't also be a spare: n\[2-3\]"),
        ("a", {"count": 0}, "count of hosts"),
        ("a", {"wait": float("nan")}, "wait for hosts"),
        ("", {"count": 2}, "names no hosts"),
        ("./gone", {"count": 2}, "can't read"),
        (calling(lambda: [Host(name="a"), Host(name="a")]), {}, "more than once: a"),
        (calling(lambda: "a"), {}, "must be a list"),
        (DiscoveryCommand(command="./gone.sh"), {"count": 2}, "can't be run: .*gone.sh"),
        (DiscoveryCommand(command="echo a; echo b:0"), {}, "output, line 2"),
        (DiscoveryCommand(command="yes a"), {}, "limit of 16 MiB"),
        (PythonSource(target="no_such_module:hosts"), {"count": 2}, "can't import"),
        (PythonSource(target=f"{__name__}:Rack"), {}, "size: Field required"),
    ],
)
async def test_bad_input_is_refused_without_waiting(source, options, reason):
    with pytest.raises(BadInput, match=reason):
        await provision(source, **options)


async def test_it_waits_through_errors_and_short_answers_for_the_count():
    command = "echo >>asked; case $(wc -l <asked) in 1) exit 1;; 2) echo a;; *) echo a; echo b:2;; esac"
    allocation = await provision(DiscoveryCommand(command=command), count=2)
    assert allocation.hosts == [Host(name="a"), Host(name="b", slots=2)]


@pytest.mark.parametrize(
    ("source", "options", "summary"),
    [
        ("n[1-2]", {"count": 3}, "The host source lists 2 of the 3 hosts needed: n[1-2]."),
        (
            Rack(size=1),
            {"count": 2, "wait": 0.1},
            "After 0.1 s, the host source lists 1 of the 2 hosts needed: r0.",
        ),
        ("empty", {"count": 2, "wait": 0.1}, "After 0.1 s, the host source lists 0 of the 2 hosts needed."),
        (DiscoveryCommand(command="true"), {}, "The host source lists no hosts."),
        (
            DiscoveryCommand(command="echo a; echo no login for $API_TOKEN >&2; exit 3"),
            {"count": 1, "wait": 0.1},
            "The discovery command ended with status 3: no login for ********",
        ),
        (calling(lambda: {}["rack"]), {}, "The host source Custom raised KeyError: 'rack'"),
    ],
)
async def test_too_few_hosts_is_a_placement_failure(source, options, summary, set_env):
    Path("empty").touch()
    set_env(API_TOKEN="made-up-token")
    with pytest.raises(Failure) as caught:
        await provision(source, **options)
    assert (caught.value.cause.category, caught.value.cause.summary) == ("placement", summary)


async def test_a_blocking_source_leaves_the_loop_free():
    started, released = threading.Event(), threading.Event()
    task = asyncio.create_task(provision(calling(lambda: started.set() or (released.wait(20) and ["a"]))))
    await until(started.is_set)
    released.set()
    assert names((await task).hosts) == ["a"]


async def test_a_source_that_never_answers_is_given_up_on():
    released = threading.Event()
    with pytest.raises(Failure, match="didn't answer within"):
        await provision(calling(released.wait, seconds=0.05))
    released.set()


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("ending", ["exit", "deadline", "cancel"])
async def test_a_discovery_command_leaves_nothing_running(ending):
    # `timeout` moves itself and its child to another process group.
    start = (
        "timeout 600 sh -c 'echo $$ >new; mv new pid; exec sleep 600' & until [ -e pid ]; do sleep 0.01; done"
    )
    command = f"{start}; {'echo a' if ending == 'exit' else 'wait'}"
    task = asyncio.create_task(
        provision(DiscoveryCommand(command=command, timeout=1.5 if ending == "deadline" else 60))
    )
    await until(Path("pid").exists)
    if ending == "cancel":
        task.cancel()
    (outcome,) = await asyncio.gather(task, return_exceptions=True)
    assert (
        type(outcome) is {"exit": Allocation, "deadline": Failure, "cancel": asyncio.CancelledError}[ending]
    )
    await until(lambda: is_gone(int(Path("pid").read_text())))


async def test_a_discovery_command_can_be_called_plainly_even_under_a_loop():
    assert DiscoveryCommand(command="echo a:4").list_hosts() == [Host(name="a", slots=4)]


async def test_candidates_are_what_the_source_lists_now():
    Path("cluster").write_text("a\nb\n")
    allocation = await provision("cluster")
    Path("cluster").write_text("a\nc\n")
    assert names(await allocation.candidates()) == ["a", "c"]
    Path("cluster").write_text("")
    assert await allocation.candidates() == []


async def test_a_pipe_is_not_asked_again():
    reader, writer = os.pipe()
    os.write(writer, b"a\n")
    os.close(writer)
    allocation = await provision(f"/dev/fd/{reader}")
    os.close(reader)
    assert (names(allocation.hosts), await allocation.candidates()) == (["a"], [])


BUILT_IN = [
    HostList(hosts="a:4"),
    HostFile(path="hosts"),
    SchedulerHosts(),
    DiscoveryCommand(command="true"),
    EC2Instances(tags={"job": "bert"}),
    PythonSource(target="a:b", arguments={"size": 2}),
]


@pytest.mark.parametrize("source", BUILT_IN, ids=lambda source: source.kind)
def test_a_built_in_source_survives_json_and_explains_its_fields(source):
    for holder in (Holder(source=source), Allocation(hosts=[Host(name="a")], source=source)):
        assert type(holder).model_validate_json(holder.model_dump_json()) == holder
    schema = source.model_json_schema()
    assert all(part["title"] and part["description"] for part in (schema, *schema["properties"].values()))


async def test_a_users_subclass_survives_json():
    loaded = Holder.model_validate_json(Holder(source=Rack(size=2)).model_dump_json())
    assert names((await provision(loaded.source)).hosts) == ["r0", "r1"]
    allocation = Allocation.model_validate_json((await provision(Rack(size=1))).model_dump_json())
    assert names(await allocation.candidates()) == ["r0"]


def test_a_users_function_is_a_source():
    source = PythonSource(target=f"{__name__}:inventory", arguments={"prefix": "n"})
    assert source.list_hosts() == [Host(name="n1", slots=4), Host(name="n2", slots=4)]


@pytest.mark.parametrize(
    ("source", "reason"), [(calling(list), "top level"), (Vault(size=1, token="made-up"), "secrets")]
)
def test_a_subclass_that_would_not_load_again_is_refused_before_it_is_stored(source, reason):
    with pytest.raises(ValidationError, match=reason):
        Holder(source=source)
