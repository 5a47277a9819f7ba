"""`ranks.py` reports what a rank sees. `ranks.py FAULT RANK` trains until that rank suffers the fault."""

import json
import os
import signal
import socket
import subprocess
import sys
import time

from mpi4py import MPI

world = MPI.COMM_WORLD


def next_batch(fault):
    if fault == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    elif fault == "exception":
        raise ValueError("a bad batch")
    elif fault == "stuck":
        time.sleep(3600)
    elif fault == "early_exit":
        os._exit(0)


def report():
    seen = {
        "rank": world.rank,
        "hostnames": world.allgather(socket.gethostname()),
        "neighbours": world.Split_type(MPI.COMM_TYPE_SHARED).allgather(world.rank),
        "library": MPI.get_vendor(),
        "cores": len(os.sched_getaffinity(0)),
        "env": dict(os.environ),
    }
    print("report", json.dumps(seen))


def loop(fault, victim):
    subprocess.Popen(["sleep", "3600"], start_new_session=True)  # What mpirun alone would leave behind.
    for step in range(1, 10_000):
        world.allreduce(step)
        print("step", step)
        time.sleep(0.05)
        if step == 3 and fault == "none":
            time.sleep(3600)  # MPI would spin, on cores that other tests share.
        if step == 3 and world.rank == victim:
            next_batch(fault)


if len(sys.argv) > 1:
    loop(sys.argv[1], int(sys.argv[2]))
else:
    report()
