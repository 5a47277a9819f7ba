import json
import os
import shutil
import subprocess

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from prefect_horovod.hosts.files import decode
from prefect_horovod.hosts.parsing import NamePattern, parse_hosts
from prefect_horovod.model.errors import BadInput
from prefect_horovod.model.folding import fold_hosts

seeded = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))

prefixes = st.sampled_from(["n", "gpu-", "a1b", "ip-10-0-", "rack_2.n"])
names = st.builds(lambda p, n, w: f"{p}{n:0{w}}", prefixes, st.integers(0, 120), st.integers(1, 4))
spans = st.builds(
    lambda first, more, width: f"{first:0{width}}" + (f"-{first + more:0{width}}" if more else ""),
    st.sampled_from([0, 1, 7, 9, 10, 98, 100, 999]),
    st.integers(0, 4),
    st.integers(1, 4),
)
brackets = st.lists(spans, min_size=1, max_size=3).map(lambda parts: f"[{','.join(parts)}]")
# Slurm takes nothing after the last range, and has an order of its own for three or more.
slurm_patterns = names | st.lists(st.tuples(prefixes, brackets).map("".join), min_size=1, max_size=2).map(
    "".join
)

FORMS = {
    "inline": lambda hosts: ", ".join(f"{name}:{n}" for name, n in hosts),
    "Open MPI": lambda hosts: "".join(f"{name}\tSlots = {n}  # ok\n\n" for name, n in hosts),
    "MPICH": lambda hosts: "".join(f"{name}:{n}\n" for name, n in hosts),
    "PBS": lambda hosts: "".join(f"{name}\n" * n for name, n in hosts),
    "LSF": lambda hosts: "".join(f"{name} {n} " for name, n in hosts),
    "Grid Engine": lambda hosts: "".join(f"{name} {n} all.q@{name} UNDEFINED\n" for name, n in hosts),
    "JSON": lambda hosts: json.dumps([{"name": name, "slots": n} for name, n in hosts], indent=1),
}


@seeded
@given(
    st.lists(st.tuples(names, st.integers(2, 9)), min_size=1, max_size=6, unique_by=lambda host: host[0]),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be"]),
)
def test_hosts_written_in_any_form_are_read_back(hosts, newline, encoding):
    for form, write in FORMS.items():
        text = decode(write(hosts).replace("\n", newline).encode(encoding), form)
        assert [(host.name, host.slots) for host in parse_hosts(text, form)] == hosts


@seeded
@given(st.sets(names, min_size=1, max_size=12))
def test_folded_names_in_our_messages_can_be_pasted_back(hosts):
    assert {host.name for host in parse_hosts(fold_hosts(sorted(hosts)), "list")} == hosts


@settings(seeded, max_examples=300)
@given(st.lists(st.sampled_from([*'a1 0:,[]-@=#\n"{}%/é\0', "slots", "::", "port=", "[1-3]"]), max_size=12))
def test_any_text_gives_distinct_hosts_or_a_one_line_refusal(pieces):
    try:
        hosts = parse_hosts("".join(pieces), "list")
    except BadInput as error:
        assert str(error).isprintable()
    else:
        assert len({host.name for host in hosts}) == len(hosts) > 0
        assert not any(host.name.startswith("-") for host in hosts)


@pytest.fixture(scope="module")
def scontrol_hostnames(tmp_path_factory):
    if not shutil.which("scontrol"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs scontrol, from Debian's slurm-client")
    # Expanding names contacts no controller, but without a file scontrol would look for one in DNS.
    config = tmp_path_factory.mktemp("slurm") / "slurm.conf"
    config.write_text("ClusterName=test\nSlurmctldHost=localhost\n")
    env = {"PATH": os.environ["PATH"], "SLURM_CONF": str(config)}
    return lambda text: subprocess.check_output(
        ["scontrol", "show", "hostnames", text], env=env, text=True, timeout=30
    ).split()


@settings(seeded, max_examples=60)
@given(st.lists(slurm_patterns, min_size=1, max_size=4))
def test_ranges_expand_as_slurm_expands_them(scontrol_hostnames, patterns):
    expected = scontrol_hostnames(",".join(patterns))
    assert [name for pattern in patterns for name in NamePattern(pattern)] == expected
    assert sum(NamePattern(pattern).size for pattern in patterns) == len(expected)
    assert [host.name for host in parse_hosts(",".join(patterns), "list")] == list(dict.fromkeys(expected))
