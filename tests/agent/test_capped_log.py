"""A log keeps its start and its end, and a copy loses and doubles nothing, however often it is cut off."""

import random
import re
import tempfile
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from prefect_horovod.agent.runtime.capped_log import CappedLog

CAP = 320
GAP = re.compile(rb"\n\[prefect-horovod: (\d+) bytes are left out here\]\n")
STREAM = random.Random(0).randbytes(20_000)
SIZES = st.integers(1, 30) | st.integers(1, 2 * CAP)


def kept_parts(path, end):
    """Where each part of a joined log lies in the stream. Every byte must be in its place, or counted."""
    parts, position = [], 0
    for number, part in enumerate(GAP.split(Path(path).read_bytes())):
        if number % 2 == 0:
            assert part == STREAM[position : position + len(part)]
            parts.append(range(position, position + len(part)))
        position += int(part) if number % 2 else len(part)
    assert position == end
    return parts


@given(st.lists(SIZES, min_size=1, max_size=25))
def test_a_log_stays_under_its_cap_and_keeps_its_start_and_its_end(sizes):
    with tempfile.TemporaryDirectory() as folder:
        log, end = CappedLog(f"{folder}/log", CAP), 0
        for size in sizes:
            log.write(end, STREAM[end : end + size])
            end += size
            assert log.end() == end
            assert sum(file.stat().st_size for file in Path(folder).iterdir()) <= CAP
        assert log.tail(100) == STREAM[:end][-100:]
        log.join(end)
        assert [file.name for file in Path(folder).iterdir()] == ["log"]
        parts = kept_parts(log.path, end)
    assert len(parts) == (1 if end <= CAP else 2)
    assert len(parts[0]) >= min(end, CAP // 2)
    assert len(parts[-1]) >= min(end, CAP * 7 // 16)


@given(
    st.lists(
        st.tuples(st.sampled_from(["print", "print", "copy", "lose the answer", "attach"]), SIZES),
        max_size=30,
    ),
    st.sampled_from([CAP, 2 * len(STREAM)]),
)
def test_a_copy_goes_on_from_wherever_it_was_cut_off(events, cap):
    with tempfile.TemporaryDirectory() as folder:
        host, copy = CappedLog(f"{folder}/host", cap), CappedLog(f"{folder}/copy", cap)
        end = copied = 0
        for event, size in [*events, *[("copy", len(STREAM))] * 10]:
            if event == "print":
                host.write(end, STREAM[end : end + size])
                end += size
            elif event == "attach":  # A new launcher knows only what is on its disk.
                copy = CappedLog(copy.path, cap)
                copied = copy.end()
            elif (read := CappedLog(host.path, cap).read(copied, size))[1] and event == "copy":
                copy.write(*read)
                copy.write(*read)
                copied = read[0] + len(read[1])
        copy.join(end)
        parts = kept_parts(copy.path, end)
    assert len(parts) == 1 or end > cap
    assert len(parts[0]) >= min(end, cap // 2)
    assert len(parts[-1]) >= min(end, cap // 4)


def test_what_a_full_disk_refused_is_counted_in_its_place(tmp_path):
    log = CappedLog(str(tmp_path / "log"), CAP)
    log.write(0, STREAM[:10])
    log.write(50, STREAM[50:60])
    assert log.read(10, 5) == (50, STREAM[50:55])
    log.join(70)
    assert kept_parts(log.path, 70) == [range(10), range(50, 60), range(70, 70)]


def test_logs_whose_names_begin_alike_stay_apart(tmp_path):
    CappedLog(str(tmp_path / "rank-10"), CAP).write(0, STREAM[:1000])
    assert CappedLog(str(tmp_path / "rank-1"), CAP).end() == 0
