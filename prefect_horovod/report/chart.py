"""The loss over all attempts, with the restarts marked."""

import base64
import math
from dataclasses import dataclass

from prefect_horovod.model.result import Result

Point = tuple[int, float]

_MOST_POINTS = 1500
_WIDTH, _HEIGHT = 660, 260
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 636, 34, 218
_BLUE, _GREY, _RED, _INK = "#2563eb", "#9ca3af", "#dc2626", "#374151"


@dataclass(frozen=True)
class Losses:
    """The points of the loss chart, and its ranges."""

    kept: list[list[Point]]
    """For each attempt, the steps that no later one did again."""
    lost: list[list[Point]]
    restarts: list[tuple[int, int]]
    """(attempt, the step that it began from)."""
    steps: tuple[int, int]
    values: tuple[float, float]

    @classmethod
    def of(cls, result: Result) -> "Losses | None":
        """The result's losses, or None if there are too few to draw."""
        stride = 1 + sum(len(attempt.losses) for attempt in result.attempts) // _MOST_POINTS
        kept, lost, restarts = [], [], []
        redone_from = math.inf
        for attempt in reversed(result.attempts):
            # Far beyond any real loss, but a range of such values can still be computed.
            points = [point for point in attempt.losses if abs(point[1]) < 1e100]
            points = points[:-1:stride] + points[-1:]
            kept.append([point for point in points if point[0] <= redone_from])
            if len(kept[-1]) < len(points):
                lost.append(kept[-1][-1:] + [point for point in points if point[0] > redone_from])
            start = attempt.resumed_from or 0
            if points:
                start = attempt.resumed_from or points[0][0] - 1
                redone_from = min(redone_from, start)
            if attempt is not result.attempts[0] and (points or attempt.resumed_from):
                restarts.append((attempt.number, start))
        everything = [point for line in kept + lost for point in line]
        steps = [step for step, _ in everything]
        if len(set(steps)) < 2:
            return None
        steps += [step for _, step in restarts]
        low, high = min(loss for _, loss in everything), max(loss for _, loss in everything)
        margin = 0 if high - low > 1e-9 * max(1, abs(high)) else max(0.5, abs(high) / 100)
        return cls(
            kept[::-1], lost[::-1], restarts[::-1], (min(steps), max(steps)), (low - margin, high + margin)
        )

    def across(self, step: float) -> float:
        """From 0 at the first step to 1 at the last."""
        return (step - self.steps[0]) / (self.steps[1] - self.steps[0])

    def up(self, loss: float) -> float:
        return (loss - self.values[0]) / (self.values[1] - self.values[0])


def loss_picture(result: Result) -> str | None:
    """Markdown for a picture that carries its own data, so that it needs no server."""
    losses = Losses.of(result)
    if not losses:
        return None
    data = base64.b64encode(_svg(losses).encode()).decode()
    return f"![The loss at each step, with restarts marked](data:image/svg+xml;base64,{data})"


def _svg(losses: Losses) -> str:
    def x(step: float) -> float:
        return round(_LEFT + losses.across(step) * (_RIGHT - _LEFT), 1)

    def y(loss: float) -> float:
        return round(_BOTTOM - losses.up(loss) * (_BOTTOM - _TOP - 8) - 4, 1)

    def curve(points: list[Point], colour: str) -> str:
        path = " ".join(f"{x(step)},{y(loss)}" for step, loss in points + points[-1:])
        return f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="1.8"/>'

    parts = [f'<rect width="{_WIDTH}" height="{_HEIGHT}" rx="6" fill="#fff"/>']
    for loss in _ticks(*losses.values):
        parts.append(f'<path d="M{_LEFT} {y(loss)}H{_RIGHT}" stroke="#e5e7eb"/>')
        parts.append(_label(_LEFT - 8, y(loss) + 4, f"{loss:.4g}", "end"))
    for step in _ticks(*losses.steps, least=1):
        parts.append(f'<path d="M{x(step)} {_BOTTOM}v4" stroke="{_GREY}"/>')
        parts.append(_label(x(step), _BOTTOM + 17, f"{step:,.0f}"))
    parts.append(f'<path d="M{_LEFT} {_BOTTOM}H{_RIGHT}" stroke="{_GREY}"/>')
    parts += [curve(line, _GREY) for line in losses.lost] + [
        curve(line, _BLUE) for line in losses.kept if line
    ]
    free_until = math.inf
    for number, step in reversed(losses.restarts):
        parts.append(f'<path d="M{x(step)} {_TOP - 6}V{_BOTTOM}" stroke="{_RED}" stroke-dasharray="4 3"/>')
        if (middle := min(x(step), _WIDTH - 40)) < free_until:
            parts.append(_label(middle, _TOP - 11, f"attempt {number}", colour=_RED))
            free_until = middle - 76
    parts += [_label(8, 14, "loss", "start"), _label((_LEFT + _RIGHT) / 2, _HEIGHT - 8, "step")]
    if losses.lost:
        parts.append(_label(_RIGHT, _HEIGHT - 8, "grey: lost, and trained again", "end", "#6b7280"))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{_HEIGHT}" '
        f'viewBox="0 0 {_WIDTH} {_HEIGHT}" font-family="sans-serif" font-size="12" stroke-linecap="round" '
        f'stroke-linejoin="round">{"".join(parts)}</svg>'
    )


def _label(x: float, y: float, text: str, anchor: str = "middle", colour: str = _INK) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" fill="{colour}">{text}</text>'


def _ticks(low: float, high: float, least: float = 0) -> list[float]:
    """Up to seven round numbers between the two."""
    rough = max((high - low) / 6, least)
    power = 10.0 ** math.floor(math.log10(rough))
    gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    return [gap * number for number in range(math.ceil(low / gap), math.floor(high / gap) + 1)]
