"""Hosts that exist only in the launcher's process. They answer as agents do, through the real framing."""

import asyncio
import ipaddress
import time
from typing import Any

from prefect_horovod.agent.framing import Decoder, encode
from prefect_horovod.model.host import Host
from prefect_horovod.remote.machine import Machine

Json = dict[str, Any]

STEP_SECONDS = 5
FIRST_ADDRESS = ipaddress.IPv4Address("198.18.0.1")
WAITING = {"file": "train.py", "line": 40, "function": "step", "source": "hvd.allreduce(gradients)"}
LOADING = {"file": "data.py", "line": 7, "function": "next_batch", "source": "return queue.get()"}


class World:
    """Every rank prints a line at each step, until one of them gets stuck."""

    def __init__(self) -> None:
        self.began = time.monotonic()
        self.stuck_rank: int | None = None
        self.last_step = 10**9

    @property
    def step(self) -> int:
        return min(self.last_step, int((time.monotonic() - self.began) / STEP_SECONDS) + 1)

    @property
    def last_step_at(self) -> float:
        return self.began + (self.last_step - 1) * STEP_SECONDS

    def get_stuck(self, rank: int) -> None:
        self.stuck_rank, self.last_step = rank, self.step

    def log(self) -> bytes:
        return b"".join(b"[step %d] mlm_loss=%.3f\n" % (n, 2 + 5 / n) for n in range(1, self.step + 1))


class SimulatedConnection:
    """Stands in for `AgentConnection`. A host's name is n1, n2 and so on."""

    is_up, logins, ping_every, launch_files = True, 1, 5.0, b""

    def __init__(self, world: World, host: Host) -> None:
        self.host, self.name, self._world = host, host.name, world
        self._ranks: list[str] = []
        self._stopped_at: float | None = None
        address = str(FIRST_ADDRESS + int(host.name[1:]))
        self.machine = Machine.model_validate(
            {
                **dict.fromkeys(("hostname", "identity", "instance"), host.name),
                "interfaces": [{"name": "eth0", "address": address, "prefix": 15, "mtu": 9000}],
                "ssh_address": address,
                "ssh_port": 22,
                "python": "3.11",
            }
        )

    async def connect(self, *_: object) -> None: ...

    close = prepare_environment = recall_environment = connect

    async def call(self, function: str, /, **arguments: Any) -> Any:
        return (await self.call_bulk(function, **arguments))[0]

    async def call_bulk(self, function: str, /, *, blob: bytes = b"", **arguments: Any) -> tuple[Any, bytes]:
        encode(arguments, blob)
        if function == "watch.news":
            value, blob = await self._news(**arguments)
        else:
            value, blob = self._answer(function, arguments), b""
        ((reply, blob),) = Decoder().feed(encode({"value": value}, blob))
        return reply["value"], blob

    def _answer(self, function: str, arguments: Json) -> Any:
        match function:
            case "survey.for_launch":
                return {
                    "mpirun": "mpirun",
                    "banner": "mpirun (Open MPI) 4.1.4",
                    "free_port": 29500,
                    "gpus": 8,
                }
            case "launch.prepare":
                self._ranks = [f"rank-{rank}" for rank in arguments["plan"]["ranks"]]
                return {"relay": "relay.sh", "hostfile": "hostfile"}
            case "evidence.gather":
                return self._evidence(arguments["tail_size"])
            case "stop.ranks":
                self._stopped_at = time.monotonic()
        return []

    async def _news(self, offsets: dict[str, int], seen: Json, wait: float, **_: Any) -> tuple[Json, bytes]:
        world = self._world
        if seen and offsets[self._ranks[0]] == len(world.log()):
            await asyncio.sleep(min(wait, STEP_SECONDS - (time.monotonic() - world.began) % STEP_SECONDS))
        log = world.log()
        chunks = [(name, offsets[name], len(log) - offsets[name]) for name in self._ranks]
        chunks = [chunk for chunk in chunks if chunk[2]]
        news = {
            "report": self._report(),
            "now": time.monotonic(),
            "relay": {},
            "growth": [],
            "chunks": chunks,
        }
        return {**news, "ends": dict.fromkeys(self._ranks, len(log))}, b"".join(log[c[1] :] for c in chunks)

    def _report(self) -> Json:
        state = {"child": [100, 1], "wrapper": [99, 1], "started": self._world.began}
        ending = {"ended": self._stopped_at, "signal": 15} if self._stopped_at else {}
        return {"stopping": self._stopped_at, "states": dict.fromkeys(self._ranks, state | ending)}

    def _evidence(self, tail_size: int) -> Json:
        def stack(name: str) -> list[Json]:
            inner = LOADING if name == f"rank-{self._world.stuck_rank}" else WAITING
            outer = [{"file": "train.py", "line": line, "function": "main"} for line in range(10)]
            return [
                {
                    "pid": 100,
                    "main": True,
                    "state": "S",
                    "threads": [{"main": True, "frames": [inner, *outer]}],
                }
            ]

        tail = (self._world.log() * tail_size)[-tail_size:].decode()  # As long as after days of training.
        return {
            "report": self._report(),
            "now": time.monotonic(),
            "stacks": {name: stack(name) for name in self._ranks},
            "tails": dict.fromkeys(self._ranks, tail),
        }
