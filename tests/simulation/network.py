"""The way to the simulated hosts. As in TCP, messages keep their order, and wait out a partition."""

import asyncio
from collections import deque

from simulation.agent import Agent

from prefect_horovod.agent.protocol import AgentError, Hello
from prefect_horovod.model.cause import Cause
from prefect_horovod.remote.errors import NoAnswer, RequestRefused
from prefect_horovod.ssh.errors import LoginFailed

LOGIN_SECONDS = 0.1


class Transport:
    def __init__(self, world, ssh):
        self._world, self._timeout = world, ssh.connect_timeout

    async def open(self, host):
        machine = self._world.hosts[host.name]
        await asyncio.sleep(LOGIN_SECONDS)
        if not machine.is_on or machine.has("no_route"):
            await asyncio.sleep(self._timeout)
            raise _login_failure(host.name, "{hosts} didn't answer on port 22.")
        if machine.has("no_sshd"):
            raise _login_failure(host.name, "{hosts} refused the connection on port 22.")
        return Channel(self._world, machine, asyncio.get_running_loop())

    async def close(self):
        pass


def _login_failure(name, wording):
    summary = wording.format(hosts=name)
    failure = LoginFailed(Cause(category="ssh", summary=summary, fix="Bring it back.", hosts=[name]))
    failure.wording, failure.transient = wording, True
    return failure


class Wire:
    """One direction of a connection."""

    def __init__(self, world, host, delayed_by):
        self._world, self._host, self._delayed_by = world, host, delayed_by
        self._messages = deque()

    def send(self, deliver, *message):
        self._messages.append((deliver, message))
        if len(self._messages) == 1:
            self._world.clock.after(self._world.latency(), self._arrive)

    def _arrive(self):
        if self._host.has("no_route") or self._host.has(self._delayed_by):
            self._world.changed.wait()(self._arrive)
            return
        for _ in range(len(self._messages)):
            deliver, message = self._messages.popleft()
            deliver(*message)


class Channel:
    runs_our_bytecode = False

    def __init__(self, world, host, process):
        self.is_open, self.last_heard = True, process.time()
        self._world, self._host, self._process = world, host, process
        self._out, self._back = Wire(world, host, "late_requests"), Wire(world, host, "late_answers")
        self._agent = Agent(world, host, process, on_exit=self._reset)
        self._waiting = []
        process.at_exit.append(self._hang_up)

    async def request(self, request, timeout):
        if not self.is_open or not self._process.is_alive:
            raise NoAnswer("the connection is closed")
        answer = self._process.create_future()
        timer = self._process.call_later(timeout, _settle, answer, NoAnswer(f"no answer in {timeout:g} s"))
        self._waiting.append(answer)
        self._out.send(self._serve, _as_sent(request), answer)
        try:
            reply = await answer
        finally:
            timer.cancel()
            self._waiting.remove(answer)
        if isinstance(reply, AgentError):
            raise RequestRefused(reply.kind, reply.message, reply.errno)
        if isinstance(reply, NoAnswer):
            raise reply
        return reply

    def close(self):
        if self.is_open:
            self.is_open = False
            for answer in self._waiting:
                _settle(answer, NoAnswer("the connection was lost"))
            self._hang_up()

    def _serve(self, request, answer):
        def reply(value):
            if not self._is_lost("answer", request):
                self._back.send(self._process.call_soon, self._hear, answer, value)

        if self._agent.is_alive and not self._is_lost("request", request):
            self._agent.answer(request, reply)
        elif not self._agent.is_alive and self._host.is_on:
            self._reset()

    def _is_lost(self, what, request):
        """Noise breaks a frame, or the connection ends with it."""
        if not self._host.losses.get(what):
            return False
        self._world.note(self._host.name, f"loses the {what}: {type(request).__name__}")
        if self._host.losses[what].pop() == "reset" or isinstance(request, Hello):
            self._agent.exit()
        return True

    def _hear(self, answer, value):
        self.last_heard = self._process.time()
        _settle(answer, value)

    def _hang_up(self):
        self._out.send(self._agent.exit)

    def _reset(self):
        if self.is_open and self._host.is_on:
            self._back.send(self._process.call_soon, self.close)


def _as_sent(request):
    """The caller goes on changing its lists and dictionaries."""
    sent = request.copy()
    vars(sent).update(
        (name, part.copy()) for name, part in vars(request).items() if type(part) in (list, dict)
    )
    return sent


def _settle(answer, value):
    if not answer.done():
        answer.set_result(value)
