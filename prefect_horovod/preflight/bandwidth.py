"""Each host's TCP throughput. An allreduce runs at one speed for all, so it can't show which host is slow."""

import statistics
from collections.abc import Iterator, Mapping, Sequence

from prefect_horovod.agent.protocol import MeasureSpeed
from prefect_horovod.launch.network import Network
from prefect_horovod.model.cause import Finding
from prefect_horovod.preflight.blame import Pair, ring
from prefect_horovod.preflight.findings import Fault, on_each, unchecked
from prefect_horovod.preflight.inspection import MARGIN_SECONDS
from prefect_horovod.preflight.network import PortRange, listening
from prefect_horovod.remote.connection import AgentConnection
from prefect_horovod.remote.pool import Answers, ask_all

_MEASURE_SECONDS = 0.15
_SLOW_SHARE = 0.25
_TRIES = 3


def in_bits(bytes_a_second: float) -> str:
    megabits = bytes_a_second * 8 / 1e6
    return f"{megabits / 1000:.1f} Gbit/s" if megabits >= 1000 else f"{megabits:.3g} Mbit/s"


def host_speeds(rates: Mapping[Pair, float]) -> dict[str, float]:
    """The slower of its directions, each with its better neighbour, so a slow host drags no other down."""
    best: dict[str, dict[int, float]] = {}
    for pair, rate in rates.items():
        for direction, name in enumerate(pair):
            own = best.setdefault(name, {})
            own[direction] = max(rate, own.get(direction, 0))
    return {name: min(own.values()) for name, own in best.items()}


def slow_hosts(speeds: Mapping[str, float]) -> list[Finding]:
    median = statistics.median_high(speeds.values())

    def judge(speed: float) -> Iterator[Fault]:
        if speed < _SLOW_SHARE * median:
            what = (
                f"TCP is far slower than the median of {in_bits(median)}, and all ranks wait for the slowest."
            )
            fix = "Check the link's speed and errors (`ethtool`, `ip -s link`), or replace the host."
            yield Fault("warning", "network", what, fix, in_bits(speed))

    return on_each("collective", speeds, judge)


async def check_bandwidth(
    connections: Sequence[AgentConnection], network: Network, ports: PortRange
) -> tuple[list[Finding], str]:
    """The findings and a note. A slow host is measured again, since a moment's load slows any."""
    rates: dict[Pair, float] = {}
    async with listening(connections, [ports], stream=True) as listeners:
        errors = dict(listeners.errors)
        names = list(listeners.values)
        for _ in range(_TRIES):
            pairs = ring(names, [1])
            for start in range(0, len(pairs), len(names) or 1):
                sources = {target: source for source, target in pairs[start : start + len(names)]}
                requests = {
                    target: MeasureSpeed(
                        address=network[source].address,
                        port=listeners.values[source][0],
                        seconds=_MEASURE_SECONDS,
                    )
                    for target, source in sources.items()
                }
                answers = await _measure(connections, requests)
                errors |= answers.errors
                for name, rate in answers.values.items():
                    rates[sources[name], name] = max(rate, rates.get((sources[name], name), 0))
            if errors or not slow_hosts(host_speeds(rates)):
                break
    if errors:
        reasons = {name: f"TCP's speed is unknown ({error})" for name, error in errors.items()}
        return unchecked("collective", "network", reasons), ""
    speeds = host_speeds(rates)
    return slow_hosts(speeds), f"TCP {in_bits(statistics.median_high(speeds.values()))} a host"


async def _measure(
    connections: Sequence[AgentConnection], requests: Mapping[str, MeasureSpeed]
) -> Answers[float]:
    asked = [connection for connection in connections if connection.name in requests]
    return await ask_all(asked, lambda connection: connection.call(requests[connection.name], MARGIN_SECONDS))
