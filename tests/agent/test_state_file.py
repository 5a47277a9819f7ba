"""A state file gives the last whole value that was written to it."""

import threading

import pytest

from prefect_horovod.agent.runtime.files import StateFile


def state_file(path):
    return StateFile(str(path), dict[str, str])


@pytest.fixture
def file(tmp_path):
    file = state_file(tmp_path / "state")
    file.reserve()
    return file


def test_it_is_empty_until_written_and_a_short_value_replaces_a_long_one(file, tmp_path):
    assert state_file(tmp_path / "missing").read() is file.read() is None
    for value in ({"text": "é\n" * 300}, {"n": "1"}, None):
        file.write(value)
        file.reserve()
        assert state_file(file.path).read() == value


def test_its_room_is_taken_beforehand_so_that_a_full_disk_cant_refuse_a_write(file, tmp_path):
    before = (tmp_path / "state").stat()
    file.write({"text": "x" * 4000})
    after = (tmp_path / "state").stat()
    assert before.st_blocks * 512 >= 4096
    assert (after.st_ino, after.st_size, after.st_mode & 0o777) == (before.st_ino, before.st_size, 0o600)


def test_a_half_written_value_is_never_seen(file):
    file.write({"step": "100"})
    assert file.read() == {"step": "100"}
    with open(file.path, "r+b") as raw:
        raw.seek(raw.read().index(b"100"))
        raw.write(b"9")
    assert file.read() == {"step": "100"}
    mender = threading.Timer(0.002, file.write, [{"step": "999"}])
    mender.start()
    assert file.read()["step"] in ("100", "999")
    mender.join()
    assert file.read() == {"step": "999"}
