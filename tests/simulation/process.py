"""A launcher's process: an event loop on the virtual clock, which can die or sleep at any await."""

import asyncio
import contextvars
import itertools
import random
from collections import deque
from contextlib import contextmanager

import pytest

from prefect_horovod.model import concurrency, disk_queue, run_folder
from prefect_horovod.model.run_folder import RunFolder

# No timer is exact, and code that sleeps until a moment counts on being past it.
TIMER_SLACK_SECONDS = 1e-6
MOST_STEPS_AT_ONCE = 100_000


class Killed(BaseException):
    """Unwinds the blocking call in which a process has died."""


class Callback:
    __slots__ = ("arguments", "call", "context", "moment")

    def __init__(self, call, arguments, context, moment=0.0):
        self.call, self.arguments, self.moment = call, arguments, moment
        self.context = contextvars.copy_context() if context is None else context

    def cancel(self):
        self.call = self.arguments = None


class Task(asyncio.Task):
    """A set of these has the same order in every run."""

    def __init__(self, coroutine, serial, **options):
        self._serial = serial
        super().__init__(coroutine, **options)

    def __hash__(self):
        return self._serial


class Process(asyncio.AbstractEventLoop):
    def __init__(self, clock, name, ahead_by=0):
        """Its wall clock is `ahead_by` seconds, since no two processes read the very same time."""
        self.name, self.ahead_by = name, ahead_by
        self.is_alive, self.is_asleep = True, False
        self.disk_seconds = 0.001
        self.at_exit = []
        """What the kernel does for it, however it ends: closing its sockets and its locks."""
        self._clock = clock
        self._ready, self._overdue, self._threads = deque(), [], deque()
        self._tasks, self._serials = set(), itertools.count()
        self._is_due = False
        self._suspended_for = 0.0
        self._interruptions = []

    @property
    def is_awake(self):
        return self.is_alive and not self.is_asleep

    def start(self, coroutine):
        self.main = self.create_task(coroutine)
        self.main.add_done_callback(lambda _: self.exit())
        return self

    def interrupt(self, steps, call):
        """Have `call` come after so many more awaits and writes."""
        self._interruptions.append([steps, call])

    def exit(self):
        """Nothing of it runs any more: no `finally`, and no write that was queued."""
        if self.is_alive:
            self.is_alive = False
            for call in self.at_exit:
                call()

    def sleep(self, seconds, is_suspended):
        """As under SIGSTOP, or on a machine that is suspended, whose monotonic clock stands still."""

        def wake():
            self.is_asleep = False
            self._suspended_for += seconds * is_suspended
            overdue, self._overdue = self._overdue, []
            for timer in overdue:  # After what has come in meanwhile, as in asyncio's own loop.
                self._ready.append(timer) if timer.moment <= self.time() else self._set(timer)
            self._run()

        if not self.is_asleep:
            self.is_asleep = True
            self._clock.after(seconds, wake)

    def unwind(self):
        """Once all is judged, so that the garbage collector needn't run its `finally` blocks."""
        self.exit()
        self._clock.process = self
        asyncio._set_running_loop(self)
        while [task.cancel() for task in list(self._tasks)]:
            while self._ready:
                if (callback := self._ready.popleft()).call:
                    callback.context.run(callback.call, *callback.arguments)
        asyncio._set_running_loop(None)

    def step(self):
        for interruption in self._interruptions:
            interruption[0] -= 1
            if interruption[0] == -1:
                interruption[1]()

    def start_thread(self, work, *_, **__):
        """It runs in one piece, a moment later."""
        self._threads.append(work)
        self.call_later(self.disk_seconds, self.run_threads)

    def run_threads(self):
        while self._threads and self.is_alive:
            self._threads.popleft()()

    def _fire(self, timer):
        if timer.call is None or not self.is_alive:
            return
        if self.is_asleep:
            self._overdue.append(timer)
        elif timer.moment > self.time():
            self._set(timer)
        else:
            self._ready.append(timer)
            self._run()

    def _set(self, timer):
        self._clock.after(max(0, timer.moment - self.time()) + TIMER_SLACK_SECONDS, self._fire, timer)
        return timer

    def _run(self):
        self._clock.process, self._is_due, ready = self, True, self._ready
        asyncio._set_running_loop(self)
        try:
            for _ in range(MOST_STEPS_AT_ONCE):
                if self._interruptions and ready:
                    self.step()
                if not ready or self.is_asleep or not self.is_alive:
                    return
                if (callback := ready.popleft()).call:
                    callback.context.run(callback.call, *callback.arguments)
            raise RuntimeError(f"{self.name} spins, and lets no time pass")
        except Killed:
            pass
        finally:
            self._is_due = False
            asyncio._set_running_loop(None)

    # What asyncio asks of a loop.

    def time(self):
        return self._clock.now - self._suspended_for + 5000

    def call_soon(self, call, *arguments, context=None):
        self._ready.append(callback := Callback(call, arguments, context))
        if not self._is_due:
            self._is_due = True
            self._clock.after(0, self._run)
        return callback

    call_soon_threadsafe = call_soon

    def call_at(self, moment, call, *arguments, context=None):
        return self._set(Callback(call, arguments, context, moment))

    def call_later(self, seconds, call, *arguments, context=None):
        return self._set(Callback(call, arguments, context, self.time() + seconds))

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coroutine, **options):
        task = Task(coroutine, next(self._serials), loop=self, **options)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def call_exception_handler(self, context):
        """Only the garbage collector calls it, at no fixed moment."""

    def get_debug(self):
        return False

    def is_closed(self):
        return False


@contextmanager
def running_on(clock, seed):
    """Gives the product the clock's time, its processes' threads, and the seed's randomness."""
    chance, take, replace = random.Random(seed), RunFolder.take, RunFolder._replace

    def block(_):
        clock.process.run_threads()
        if not clock.process.is_alive:
            raise Killed

    def take_until_exit(folder):
        take(folder)
        clock.process.at_exit.append(folder._lock.close)

    def replace_unless_killed(*arguments):
        clock.process.step()
        if not clock.process.is_alive:
            raise Killed
        replace(*arguments)

    def start_thread(*arguments, **options):
        clock.process.start_thread(*arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("time.time", lambda: clock.wall_time() + clock.process.ahead_by)
        patch.setattr("time.monotonic", lambda: clock.process.time())
        patch.setattr("time.sleep", block)
        patch.setattr("random.random", chance.random)
        patch.setattr("secrets.randbelow", chance.randrange)
        patch.setattr("secrets.token_hex", lambda size: chance.randbytes(size).hex())
        patch.setattr(concurrency, "start_thread", start_thread)
        patch.setattr(disk_queue, "start_thread", start_thread)
        patch.setattr(run_folder, "_RESERVED_BYTES", 0)
        patch.setattr(RunFolder, "take", take_until_exit)
        patch.setattr(RunFolder, "_replace", replace_unless_killed)
        yield patch
