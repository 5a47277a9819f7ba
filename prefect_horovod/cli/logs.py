"""`prefect-horovod logs`: the ranks' output, from the run folder."""

import sys
import time
from collections.abc import Sequence
from typing import BinaryIO

import click

from prefect_horovod.agent.runtime.capped_log import CappedLog
from prefect_horovod.model.errors import BadInput
from prefect_horovod.model.result import Attempt
from prefect_horovod.model.run_folder import RunFolder

_CHUNK = 1 << 20


@click.command()
@click.argument("run_dir")
@click.option("-r", "--rank", "ranks", type=int, multiple=True, metavar="N", help="Only this rank.")
@click.option("--attempt", type=int, metavar="N", help="[default: the last]")
@click.option("-f", "--follow", is_flag=True, help="Go on printing, through restarts, until the run ends.")
def logs(run_dir: str, ranks: Sequence[int], attempt: int | None, follow: bool) -> None:
    """Print the ranks' output. One rank's is printed exactly; with more, each line gets its rank."""
    folder, out = RunFolder(run_dir), sys.stdout.buffer
    launched = [each.number for each in folder.read_result().attempts if each.ranks]
    if (attempt is not None and attempt not in launched) or (not launched and not follow):
        raise BadInput(
            f"{folder.path} has no logs of {'any attempt' if attempt is None else f'attempt {attempt}'}"
        )
    number = attempt or max(launched, default=1)
    printers: list[_Printer] = []
    while True:
        going = follow and folder.has_launcher()
        attempts = folder.read_result().attempts
        if number <= len(attempts):
            printers = printers or _printers(folder, attempts[number - 1], ranks, out)
            ended = attempts[number - 1].ended_at is not None
            for printer in printers:
                printer.catch_up(last=ended or not going)
            if ended and follow and attempt is None:
                number, printers = number + 1, []
                continue
            going = going and not ended
        if not going:
            break
        time.sleep(0.2)
    if follow and folder.read_result().status == "running" and not folder.has_launcher():
        click.echo(
            "The run's launcher is gone, so its logs wait on the hosts until it is run again.", err=True
        )


class _Printer:
    def __init__(self, log: CappedLog, tag: bytes, out: BinaryIO) -> None:
        self._log, self._tag, self._out = log, tag, out
        self._offset = 0
        self._unfinished = b""

    def catch_up(self, last: bool) -> None:
        while True:
            self._offset, data = self._log.read(self._offset, _CHUNK)
            self._offset += len(data)
            self._out.write(self._tagged(data, last and not data) if self._tag else data)
            if not data:
                return self._out.flush()

    def _tagged(self, data: bytes, last: bool) -> bytes:
        *lines, self._unfinished = (self._unfinished + data).split(b"\n")
        if self._unfinished and (last or len(self._unfinished) > _CHUNK):
            lines, self._unfinished = [*lines, self._unfinished], b""
        return b"".join(self._tag + line + b"\n" for line in lines)


def _printers(folder: RunFolder, attempt: Attempt, wanted: Sequence[int], out: BinaryIO) -> list[_Printer]:
    known = {rank.rank: rank for rank in attempt.ranks}
    if known and (missing := [number for number in wanted if number not in known]):
        raise BadInput(f"there is no rank {missing[0]}: the job has {len(known)}, counted from 0")
    chosen = sorted(known.keys() & set(wanted or known))
    return [_Printer(folder.log(known[n].log), b"[%d] " % n if len(chosen) > 1 else b"", out) for n in chosen]
