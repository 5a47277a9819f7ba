import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefect_horovod.preflight.blame import blame, cover, isolate, ring
from prefect_horovod.preflight.network import host_speeds, slow_hosts


def names(count):
    return [f"n{number}" for number in range(1, count + 1)]


def blamed(count, fails):
    tried = cover(names(count))
    return {each.direction: each.hosts for each in blame(tried, [pair for pair in tried if fails(*pair)])}


def test_every_pair_is_tried_up_to_64_hosts_and_a_linear_share_beyond():
    assert len(set(cover(names(64)))) == 64 * 63
    for count in (65, 1000):
        pairs = set(cover(names(count)))
        assert 8 * count <= len(pairs) <= 18 * count
        assert {(target, source) for source, target in pairs} == pairs
        assert all(("n1", name) in pairs for name in names(count)[1:])


@given(
    st.sampled_from([3, 4, 9, 100]), st.data(), st.sets(st.sampled_from(["inbound", "outbound"]), min_size=1)
)
def test_one_host_behind_a_firewall_is_blamed_and_no_peer(count, data, ways):
    bad = data.draw(st.sampled_from(names(count)))

    def fails(source, target):
        return (target == bad and "inbound" in ways) or (source == bad and "outbound" in ways)

    assert blamed(count, fails) == {way: [bad] for way in ways}


@pytest.mark.parametrize(
    ("count", "fails", "expected"),
    [
        (2, lambda source, target: target == "n2", {"inbound": ["n2"]}),
        (3, lambda source, target: target != "n1", {"inbound": ["n2", "n3"]}),
        (3, lambda source, target: True, {"inbound": ["n1", "n2", "n3"]}),
        (5, lambda source, target: source == "n4" and target < "n3", {"outbound": ["n4"]}),
        (8, lambda a, b: (a > "n6") != (b > "n6"), {"inbound": ["n7", "n8"], "outbound": ["n7", "n8"]}),
    ],
    ids=["two hosts", "two of three", "all", "towards some", "the smaller side of a split"],
)
def test_blame(count, fails, expected):
    assert blamed(count, fails) == expected


async def culprits(count, works):
    trials = []

    async def passes(hosts):
        trials.append(hosts)
        return works(hosts)

    return await isolate(names(count), passes), len(trials)


@pytest.mark.parametrize("count", [3, 4, 5, 7, 16, 64])
@pytest.mark.parametrize("even_alone", [True, False])
async def test_splitting_finds_the_bad_host_wherever_it_stands(count, even_alone):
    for bad in names(count):
        named, trials = await culprits(
            count, lambda hosts, bad=bad: bad not in hosts or (len(hosts) == 1 and not even_alone)
        )
        assert named == [bad]
        assert trials <= 2 * count.bit_length() + 4


async def test_splitting_finds_several_bad_hosts():
    assert (await culprits(16, lambda hosts: not {"n2", "n11"} & set(hosts)))[0] == ["n2", "n11"]


async def test_splitting_blames_nobody_when_it_cannot_tell():
    assert await culprits(64, lambda hosts: False) == ([], 6)
    for count in (2, 3, 4, 5, 7):
        assert (await culprits(count, lambda hosts: len(hosts) == 1))[0] == []
    assert (await culprits(8, lambda hosts: True))[0] == []


@pytest.mark.parametrize("end", [0, 1], ids=["sending", "receiving"])
def test_a_slow_host_drags_no_neighbour_down(end):
    rates = {pair: 1e6 if pair[end] == "n2" else 1e9 for pair in ring(names(5), [1])}
    assert [finding.hosts for finding in slow_hosts(host_speeds(rates))] == [["n2"]]
