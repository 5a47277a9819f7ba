"""The command behind scripts/simulate."""

import argparse
import multiprocessing
import sys
import time
from collections import Counter
from pprint import pprint

from simulation.runner import play
from simulation.schedule import draw


def seeds(text):
    first, _, last = text.partition("-")
    if found := range(int(first), int(last or first) + 1):
        return found
    raise ValueError(text)


def judge(seed):
    violation = play(draw(seed)).violation
    return seed, violation and violation.invariant, str(violation)


def replay(seed):
    pprint(draw(seed), width=110)
    run = play(draw(seed))
    print(f"{run.trace()}\n\nDigest: {run.digest()}\nSeed {seed}: {run.violation or 'all invariants hold'}")
    return bool(run.violation)


def search(seeds, processes):
    began, broken = time.monotonic(), Counter()
    with multiprocessing.Pool(processes) as pool:
        for seed, invariant, words in pool.imap(judge, seeds, chunksize=10):
            if invariant:
                broken[invariant] += 1
                print(f"Seed {seed}: {words}", flush=True)
    kinds = "".join(f", {count} {invariant}" for invariant, count in broken.most_common())
    print(f"{len(seeds):,} schedules in {time.monotonic() - began:.0f} s: {broken.total()} failed{kinds}.")
    return bool(broken)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("scripts/simulate", description="Play seeded schedules of faults.")
    parser.add_argument("seeds", type=seeds, nargs="?", default="0-999", help="FIRST-LAST, or one to trace")
    parser.add_argument("--processes", type=int, help="one for each core, unless given")
    given = parser.parse_args()
    sys.exit(replay(given.seeds[0]) if len(given.seeds) == 1 else search(given.seeds, given.processes))
