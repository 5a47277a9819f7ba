"""What the leader and the daemons do under each launch method."""

from simulation.hosts import Wrapper

from prefect_horovod.agent.stored import rank_name

START_SECONDS = 0.05
MPI_KILL_SECONDS = 1
REPORT_SECONDS = 10


class Launch:
    """An attempt as the world sees it, on all of its hosts."""

    def __init__(self, world, spec):
        self.world, self.id, self.number = world, spec.launch_id, len(world.launches) + 1
        self.attempts, self.ranks = [], []
        self.leader = None
        """The first host's attempt, once it has started."""
        self.has_marked_its_end = False
        self.program = world.program(self, spec.command)

    @property
    def hosts(self):
        return [attempt.host for attempt in sorted(self.attempts, key=lambda attempt: attempt.spec.ranks)]

    def start_ranks(self, attempt):
        for rank in attempt.spec.ranks if attempt.main.runs else []:
            self.ranks.append(Wrapper(attempt, rank_name(rank), rank))
            self.program.on_start(self.ranks[-1])

    def has_finished_on(self, attempt):
        return [rank.status for rank in self.ranks if rank.attempt is attempt] == [0] * len(
            attempt.spec.ranks
        )

    def until(self, attempt, holds):
        """Says whether it came to hold while that host's leader or daemon still ran."""
        while attempt.main.runs and not holds():
            yield self.world.changed.wait()
        return attempt.main.runs

    def leave(self, attempt):
        yield START_SECONDS
        if attempt.main.runs:
            attempt.main.exit(0)
            if attempt is self.leader and attempt.main.status == 0 and attempt.spec.checkpoint_folder:
                self.world.folder.amend(attempt.job.key, launch=self.id, finished=self.id)
                self.has_marked_its_end = True
            if attempt is self.leader:
                self.world.happens("leader_exit")


class DirectLaunch(Launch):
    """Each host starts its own ranks, and tells the first when they have all exited with 0."""

    def __init__(self, world, spec):
        super().__init__(world, spec)
        self._finished = []

    def run(self, attempt, request):
        if request.leads:
            self.leader = attempt
        yield START_SECONDS
        self.start_ranks(attempt)
        if not (yield from self.until(attempt, lambda: self._have_left(attempt))):
            return
        if not self.has_finished_on(attempt):
            return attempt.main.exit(1)
        barrier = attempt.spec.exit_barrier
        if request.leads:
            yield from self.until(attempt, lambda: not barrier or len(self._finished) == barrier.hosts - 1)
        else:
            yield from self._report(attempt)
        yield from self.leave(attempt)

    def _have_left(self, attempt):
        return all(rank.status is not None for rank in self.ranks if rank.attempt is attempt)

    def _report(self, attempt):
        until = self.world.clock.now + REPORT_SECONDS
        while attempt.main.runs and self.world.clock.now < until:
            if self._reaches_leader(attempt):
                self._finished.append(attempt)
                return self.world.changed.ring()
            yield self.world.changed.wait(until - self.world.clock.now + 0.001)

    def _reaches_leader(self, attempt):
        return self.leader and self.leader.main.runs and attempt.host.reaches(self.leader.host)


class MpiLaunch(Launch):
    """mpirun asks for a daemon on each other host. If one of them or a rank's wrapper dies, all do."""

    def __init__(self, world, spec):
        super().__init__(world, spec)
        self._has_started = self._has_finished = False

    def run(self, attempt, request):
        yield from self._mpirun(attempt, request.hostfile) if request.leads else self._daemon(attempt)
        yield MPI_KILL_SECONDS
        for rank in attempt.ranks if not attempt.main.is_alive else []:
            if rank.runs:  # MPI gives up in a rank that has lost its daemon.
                rank.exit(1)

    def _mpirun(self, attempt, hostfile):
        self.leader = attempt
        yield START_SECONDS
        others = [line.split()[0] for line in hostfile.splitlines()[1:]]
        attempt.relay = {str(number): [address, "orted"] for number, address in enumerate(others)}
        attempt.host.news.ring()

        def heard():
            return [each for each in self.attempts if each.main and attempt.host.reaches(each.host)]

        def has_failed():
            return any(self._has_failed_on(each) for each in heard())

        yield from self.until(attempt, lambda: len(heard()) > len(others) or has_failed())
        if attempt.main.runs and not has_failed():
            self._has_started = True
            self.world.changed.ring()
            self.start_ranks(attempt)
        finished = set()

        def have_all_finished():
            finished.update(each.host.name for each in heard() if self.has_finished_on(each))
            return len(finished) > len(others)

        if (yield from self.until(attempt, lambda: have_all_finished() or has_failed())):
            self._has_finished = have_all_finished()
            yield from self.leave(attempt) if self._has_finished else self._abort(attempt)

    def _daemon(self, attempt):
        def hears(holds):
            return lambda: (
                attempt.host.reaches(self.leader.host) and (holds() or not self.leader.main.is_alive)
            )

        if (yield from self.until(attempt, hears(lambda: self._has_started))) and self.leader.main.is_alive:
            self.start_ranks(attempt)
        if (yield from self.until(attempt, hears(lambda: False))):
            yield from self.leave(attempt) if self._has_finished else self._abort(attempt)

    def _has_failed_on(self, attempt):
        return not attempt.main.is_alive or any(rank.status for rank in self.ranks if rank.attempt is attempt)

    def _abort(self, attempt):
        self.world.judge.on_abort(self)
        for rank in attempt.ranks:
            rank.is_told_to_end |= rank.is_alive
            rank.terminate()
        if any(rank.is_alive for rank in attempt.ranks):
            yield MPI_KILL_SECONDS
        for rank in attempt.ranks:
            rank.kill()
            rank.is_told_to_end = True
            rank.leave_if_free()
        attempt.main.exit(1)
