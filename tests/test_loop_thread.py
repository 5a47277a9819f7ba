"""The runner that Prefect's tasks and Airflow's operators share."""

import asyncio
import contextvars
import copy
import signal
import subprocess
import sys
import threading

import pytest

from prefect_horovod.loop_thread import Killed, LoopThread


class TimeLimit(BaseException):
    pass


async def work_until_cancelled(notes, on_start, on_clean_up=lambda: None):
    try:
        on_start()
        await asyncio.sleep(60)
    finally:
        on_clean_up()
        await asyncio.sleep(0.3)
        notes.append("cleaned up")


def signal_main(number):
    signal.pthread_kill(threading.main_thread().ident, number)


def test_it_runs_again_and_again_in_the_callers_context_and_can_be_copied():
    variable, loop = contextvars.ContextVar("variable"), LoopThread()

    async def read():
        return variable.get()

    for value in range(2):
        variable.set(value)
        assert loop.run(read()) == copy.deepcopy(loop).run(read()) == value


@pytest.mark.parametrize("error", [KeyError, SystemExit])
def test_the_works_error_reaches_the_caller(error):
    async def fail():
        raise error

    with pytest.raises(error):
        LoopThread().run(fail())


def test_a_kill_waits_for_the_clean_up_and_nothing_starts_after_it():
    loop, notes = LoopThread(), []
    for _ in range(2):
        with pytest.raises(Killed):
            loop.run(work_until_cancelled(notes, loop.kill))
        assert notes == ["cleaned up"]


def test_a_time_limit_in_the_caller_waits_for_the_clean_up_even_through_ctrl_c():
    def limit(*_):
        raise TimeLimit

    def later(number):
        return threading.Timer(0.05, signal_main, [number]).start

    notes, handlers = [], {signal.SIGUSR1: limit, signal.SIGINT: signal.default_int_handler}
    earlier = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    try:
        with pytest.raises(TimeLimit):
            LoopThread().run(work_until_cancelled(notes, later(signal.SIGUSR1), later(signal.SIGINT)))
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
    assert notes == ["cleaned up"]


def test_a_stuck_loop_holds_neither_the_caller_nor_the_process_and_prefect_is_not_imported():
    script = """
import sys, time
from prefect_horovod import loop_thread
loop_thread._KILL_TIMEOUT = loop_thread._LEFTOVERS_TIMEOUT = 0.1
loop = loop_thread.LoopThread()
async def stuck():
    loop.kill()
    time.sleep(600)
try:
    loop.run(stuck())
except loop_thread.Killed:
    print("killed", "prefect" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True, timeout=30) == "killed False\n"
