"""A result in the terminal. Text from logs and hosts is never read as rich's markup."""

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from prefect_horovod.model.folding import fold_hosts, fold_numbers
from prefect_horovod.model.result import Attempt, Result
from prefect_horovod.model.run_folder import RunFolder
from prefect_horovod.model.text import duration
from prefect_horovod.report.chart import Losses
from prefect_horovod.report.phrases import ROLES, alike, by_interest, ending, progress, ranks_and_hosts, steps
from prefect_horovod.report.summary import unconfirmed_warning
from prefect_horovod.report.tails import culprits, tail
from prefect_horovod.report.text import one_line

_COLOURS = {"succeeded": "green", "failed": "red", "cancelled": "yellow", "running": "blue"}
_MOST_ROWS = 16
_CHART_ROWS = 8


def print_result(result: Result, folder: RunFolder, console: Console) -> None:
    """Print a result. The verdict and the fix come last, where they stay on the screen."""

    def say(text: str = "", style: str = "") -> None:
        safe = text.encode(console.encoding, "replace").decode(console.encoding)
        console.print(Text(safe, style), soft_wrap=True)

    if losses := Losses.of(result):
        say()
        for line in _chart(losses, min(console.width, 80), console.options.ascii_only):
            say(line)
    if result.attempts:
        last = result.attempts[-1]
        say()
        console.print(_rank_table(last))
        for attempt in result.attempts[:-1][-_MOST_ROWS:]:
            reached = f" (steps {steps(attempt)})" if steps(attempt) else ""
            say(one_line(f"Attempt {attempt.number}{reached}: {attempt.cause or 'finished'}"))
        for rank in culprits(last)[:1]:
            if lines := tail(folder, rank.log, most_lines=20):
                file = one_line(str(folder.path / rank.log))
                say(
                    f"\nThe last lines of {ranks_and_hosts([rank])} ({file}):",
                    "bold",
                )
                for line in lines:
                    say(f"  {line}")
    if result.cause and result.cause.evidence and not (result.attempts and culprits(result.attempts[-1])):
        say()
        for line in result.cause.evidence[-20:]:
            say(f"  {one_line(line)}")
    say()
    say(progress(result)[1].replace(" ·", ","), f"bold {_COLOURS[result.status]}")
    if result.cause:
        say(one_line(str(result.cause)))
        if result.cause.fix:
            say(f"What to do: {one_line(result.cause.fix, 2000)}", "bold")
    if warning := unconfirmed_warning(result):
        say(one_line(warning), "yellow")
    say(f"Logs and result.json: {one_line(str(folder.path))}", "dim")


def _rank_table(attempt: Attempt) -> Table:
    few = len(attempt.ranks) <= _MOST_ROWS
    groups = [[rank] for rank in by_interest(attempt.ranks)] if few else alike(attempt.ranks)
    table = Table("Rank", "Host", "GPU", "Role", "Ending", "Duration", box=box.SIMPLE_HEAD, show_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    for group in groups:
        durations = [rank.duration for rank in group if rank.duration is not None]
        cells = [
            fold_numbers(rank.rank for rank in group),
            fold_hosts(rank.host for rank in group),
            fold_numbers(rank.gpu for rank in group if rank.gpu is not None),
            ROLES[group[0].role],
            ending(group[0]),
            duration(max(durations)) if durations else "",
        ]
        style = "red" if group[0].role in ("culprit", "failed") else ""
        table.add_row(*(Text(one_line(cell, 80)) for cell in cells), style=style)
    return table


def _chart(losses: Losses, width: int, ascii_only: bool) -> list[str]:
    """Columns of blocks, each as high as the mean loss of its steps."""
    blocks, axis, mark = (" ....####", "-", "^") if ascii_only else (" ▁▂▃▄▅▆▇█", "─", "▲")
    columns = max(20, width - 12)
    samples: list[list[float]] = [[] for _ in range(columns)]
    for step, loss in (point for line in losses.kept for point in line):
        samples[round(losses.across(step) * (columns - 1))].append(losses.up(loss))
    heights, height = [], 0
    for column in samples:
        height = 1 + round(sum(column) / len(column) * (8 * _CHART_ROWS - 1)) if column else height
        heights.append(height)
    labels = {
        _CHART_ROWS - 1: f"{losses.values[1]:.4g}",
        _CHART_ROWS // 2: "loss",
        0: f"{losses.values[0]:.4g}",
    }
    lines = [
        f"{labels.get(row, ''):>10} " + "".join(blocks[min(8, max(0, each - 8 * row))] for each in heights)
        for row in reversed(range(_CHART_ROWS))
    ]
    restarts = {round(losses.across(step) * (columns - 1)) for _, step in losses.restarts}
    lines.append(" " * 11 + "".join(mark if index in restarts else axis for index in range(columns)))
    first, last = (f"{step:,}" for step in losses.steps)
    middle = f"step ({mark} restart)" if restarts else "step"
    lines.append(" " * 11 + first + middle.center(columns - len(first) - len(last)) + last)
    return [line.rstrip() for line in lines]
