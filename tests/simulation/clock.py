"""Virtual time. It jumps from one thing that is due to the next, in an order that never varies."""

import heapq
import itertools
import math

EPOCH = 1_800_000_000


class Bell:
    """Wakes the activities that wait for it."""

    def __init__(self, clock):
        self._clock = clock
        self._waiting = []

    def wait(self, timeout=math.inf):
        """For an activity to yield."""

        def park(resume):
            once = [resume]
            self._waiting.append(once)
            if timeout < math.inf:
                self._clock.after(timeout, _resume, once)

        return park

    def ring(self):
        waiting, self._waiting = self._waiting, []
        for once in filter(None, waiting):
            self._clock.after(0, _resume, once)


def _resume(once):
    if once:
        once.pop()()


class Clock:
    def __init__(self):
        self.now = 0.0
        self.process = None
        """The one whose code is running."""
        self._due = []
        self._order = itertools.count()

    def wall_time(self):
        return EPOCH + self.now

    def after(self, seconds, call, *arguments):
        heapq.heappush(self._due, (self.now + seconds, next(self._order), call, arguments))

    def spawn(self, activity):
        """Run a generator that yields seconds to sleep for, or a `Bell.wait`."""

        def resume():
            wait = next(activity, None)
            if callable(wait):
                wait(resume)
            elif wait is not None:
                self.after(wait, resume)

        resume()

    def run(self, is_done, seconds):
        """Says whether it was done in that time."""
        until = self.now + seconds
        while not is_done():
            if not self._due or self._due[0][0] > until:
                return False
            self.now, _, call, arguments = heapq.heappop(self._due)
            call(*arguments)
        return True
