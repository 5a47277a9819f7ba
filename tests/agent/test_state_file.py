"""A cell gives the last whole value that was written to it."""

import threading

import pytest

from prefect_horovod.agent.runtime.files import StateFile


@pytest.fixture
def cell(tmp_path):
    cell = StateFile(str(tmp_path / "cell"))
    cell.reserve()
    return cell


def test_it_is_empty_until_written_and_a_short_value_replaces_a_long_one(cell, tmp_path):
    assert StateFile(str(tmp_path / "missing")).read() == cell.read() == {}
    for value in ({"text": "é\n" * 300}, {"n": 1}, {}):
        cell.write(value)
        cell.reserve()
        assert StateFile(cell.path).read() == value


def test_its_room_is_taken_beforehand_so_that_a_full_disk_cant_refuse_a_write(cell, tmp_path):
    before = (tmp_path / "cell").stat()
    cell.write({"text": "x" * 4000})
    after = (tmp_path / "cell").stat()
    assert before.st_blocks * 512 >= 4096
    assert (after.st_ino, after.st_size, after.st_mode & 0o777) == (before.st_ino, before.st_size, 0o600)


def test_a_half_written_value_is_never_seen(cell):
    cell.write({"step": 100})
    assert cell.read() == {"step": 100}
    with open(cell.path, "r+b") as file:
        file.seek(file.read().index(b"100"))
        file.write(b"9")
    assert cell.read() == {"step": 100}
    mender = threading.Timer(0.002, cell.write, [{"step": 999}])
    mender.start()
    assert cell.read()["step"] in (100, 999)
    mender.join()
    assert cell.read() == {"step": 999}
