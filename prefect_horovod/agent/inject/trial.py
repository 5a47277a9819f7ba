"""The trial allreduce, run by the job's own Python as every rank: `python trial.py STACK`.

STACK is horovod.mxnet, horovod.torch, horovod.tensorflow, mpi4py or torch. Each rank prints what it saw, and
the launcher judges it. On a GPU the tensors live there, so that NCCL and the fabric are tried too.
"""

import importlib
import json
import os
import sys
import time
from typing import Any, Callable, NamedTuple

MARK = "prefect-horovod trial "
_ELEMENTS = {False: 1 << 18, True: 1 << 23}  # Of four bytes: 1 MiB on a CPU, 32 MiB on a GPU.
_ROUNDS = 3


class World(NamedTuple):
    """This rank's place among the others, in terms that all stacks share."""

    rank: int
    size: int
    on_gpu: bool
    add_up: Callable[[], float]
    """Sums a tensor of `share(rank)` over all ranks, waits for it, and gives its last element."""
    leave: Callable[[], Any]


def share(rank: int) -> float:
    """Small, so that the sum over any cluster is exact in 32 bits."""
    return float(rank % 8 + 1)


def _load(name: str) -> Any:
    module = importlib.import_module(name)
    print("loaded", name, flush=True)
    return module


def _horovod_mxnet() -> World:
    mx, hvd = _load("mxnet"), _load("horovod.mxnet")
    hvd.init()
    gpus = mx.context.num_gpus()
    place = mx.gpu(hvd.local_rank() % gpus) if gpus else mx.cpu()
    tensor = mx.nd.full((_ELEMENTS[gpus > 0],), share(hvd.rank()), ctx=place)

    def add_up() -> float:
        return float(hvd.allreduce(tensor, average=False)[-1].asscalar())

    return World(hvd.rank(), hvd.size(), gpus > 0, add_up, mx.nd.waitall)


def _torch_tensor(torch: Any, rank: int, local_rank: int) -> Any:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if gpus:
        torch.cuda.set_device(local_rank % gpus)
    return torch.full((_ELEMENTS[gpus > 0],), share(rank), device="cuda" if gpus else "cpu")


def _horovod_torch() -> World:
    torch, hvd = _load("torch"), _load("horovod.torch")
    hvd.init()
    tensor = _torch_tensor(torch, hvd.rank(), hvd.local_rank())

    def add_up() -> float:
        return float(hvd.allreduce(tensor, op=hvd.Sum)[-1])

    return World(hvd.rank(), hvd.size(), tensor.is_cuda, add_up, hvd.shutdown)


def _horovod_tensorflow() -> World:
    tf, hvd = _load("tensorflow"), _load("horovod.tensorflow")
    if not tf.executing_eagerly():
        tf.compat.v1.enable_eager_execution()
    hvd.init()
    gpus = tf.config.experimental.list_physical_devices("GPU")
    if gpus:
        own = gpus[hvd.local_rank() % len(gpus)]
        tf.config.experimental.set_memory_growth(own, True)
        tf.config.experimental.set_visible_devices(own, "GPU")
    tensor = tf.fill([_ELEMENTS[bool(gpus)]], share(hvd.rank()))

    def add_up() -> float:
        return float(hvd.allreduce(tensor, op=hvd.Sum)[-1])

    return World(hvd.rank(), hvd.size(), bool(gpus), add_up, hvd.shutdown)


def _mpi4py() -> World:
    from array import array

    _load("mpi4py")
    mpi = importlib.import_module("mpi4py.MPI")
    world = mpi.COMM_WORLD
    mine = array("f", [share(world.rank)]) * _ELEMENTS[False]
    total = array("f", mine)

    def add_up() -> float:
        world.Allreduce([mine, mpi.FLOAT], [total, mpi.FLOAT])
        return total[-1]

    return World(world.rank, world.size, False, add_up, mpi.Finalize)


def _torch() -> World:
    torch, distributed = _load("torch"), _load("torch.distributed")
    tensor = _torch_tensor(torch, int(os.environ["RANK"]), int(os.environ["LOCAL_RANK"]))
    distributed.init_process_group("nccl" if tensor.is_cuda else "gloo")

    def add_up() -> float:
        total = tensor.clone()
        distributed.all_reduce(total)
        return float(total[-1])

    rank, size = distributed.get_rank(), distributed.get_world_size()
    return World(rank, size, tensor.is_cuda, add_up, distributed.destroy_process_group)


STACKS = {
    "horovod.mxnet": _horovod_mxnet,
    "horovod.torch": _horovod_torch,
    "horovod.tensorflow": _horovod_tensorflow,
    "mpi4py": _mpi4py,
    "torch": _torch,
}


def main(stack: str, script: str = "") -> None:
    if script and sys.path[0] == "":  # Find packages as the job's script would.
        sys.path[0] = os.path.dirname(os.path.realpath(script))
    world = STACKS[stack]()
    print("joined as rank", world.rank, "of", world.size, flush=True)
    sums, seconds = [], []
    for _ in range(_ROUNDS):
        began = time.monotonic()
        sums.append(world.add_up())
        seconds.append(time.monotonic() - began)
        print("summed", flush=True)
    seen = {"size": world.size, "sums": sums, "seconds": min(seconds), "bytes": 4 * _ELEMENTS[world.on_gpu]}
    print("\n" + MARK + json.dumps(dict(seen, on_gpu=world.on_gpu)), flush=True)
    world.leave()


if __name__ == "__main__":
    main(*sys.argv[1:])
