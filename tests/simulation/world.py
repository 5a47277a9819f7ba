"""All that is true in one simulation, whatever the launchers believe."""

import random
from collections import Counter

from simulation.clock import Bell, Clock
from simulation.hosts import Host
from simulation.launches import DirectLaunch, MpiLaunch
from simulation.storage import SharedFolder


class World:
    def __init__(self, seed, names, program, judge):
        """`program(launch, command)` makes what a launch's ranks run. `judge` hears of what they do."""
        self.clock, self.program, self.judge = Clock(), program, judge
        self.changed = Bell(self.clock)
        self.folder = SharedFolder(self.clock)
        self.hosts, self.launches = {}, {}
        for number, name in enumerate(names, 1):
            self.hosts[name] = Host(self, name, f"192.0.2.{number}")
        self.trace, self.requests = [], 0
        self._chance = random.Random(seed)
        self._moments, self._awaited = Counter(), {}

    def note(self, who, what):
        self.trace.append((self.clock.now, who, what))

    def latency(self):
        return 0.001 + 0.02 * self._chance.random() ** 3

    def launch_of(self, attempt):
        spec = attempt.spec
        if spec.launch_id not in self.launches:
            method = MpiLaunch if spec.leader == "mpirun" else DirectLaunch
            self.launches[spec.launch_id] = method(self, spec)
        self.launches[spec.launch_id].attempts.append(attempt)
        return self.launches[spec.launch_id]

    def when(self, moment, count, call):
        """Call it when that moment comes for the `count`th time."""
        self._awaited.setdefault((moment, count), []).append(call)

    def happens(self, moment):
        self._moments[moment] += 1
        for call in self._awaited.pop((moment, self._moments[moment]), ()):
            call()
