"""Names and numbers folded into ranges, so that 200 hosts read as `n[1-200]`."""

import re
from collections.abc import Iterable

_NUMBERED = re.compile(r"(.*?)([0-9]+)([^0-9]*)")


def fold_numbers(numbers: Iterable[int], width: int = 0) -> str:
    """0, 1, 2 and 5 as `0-2,5`."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ",".join(f"{a:0{width}}" if a == b else f"{a:0{width}}-{b:0{width}}" for a, b in runs)


def fold_hosts(names: Iterable[str]) -> str:
    """n1, n2, n3 and big7 as `n[1-3], big7`."""
    parts = [(name, _NUMBERED.fullmatch(name)) for name in dict.fromkeys(names)]
    padded = {(m[1], m[3], len(m[2])) for _, m in parts if m and m[2] != str(int(m[2]))}
    groups: dict[tuple[str, str, int], list[int]] = {}
    for name, match in parts:
        if match:
            width = len(match[2]) if (match[1], match[3], len(match[2])) in padded else 0
            groups.setdefault((match[1], match[3], width), []).append(int(match[2]))
        else:
            groups[name, "", -1] = []
    folded = []
    for (prefix, suffix, width), numbers in groups.items():
        middle = fold_numbers(numbers, width)
        folded.append(f"{prefix}[{middle}]{suffix}" if len(numbers) > 1 else prefix + middle + suffix)
    return ", ".join(folded)
