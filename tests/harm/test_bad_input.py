"""A damaged record or a monstrous host list is refused in words."""

import json
import subprocess
from pathlib import Path

import pytest
from support.command_line import PROGRAM, call

from prefect_horovod import BadInput, Job, provision, run_job

STORED = Path(__file__).parents[1] / "stored/0.1/run"


@pytest.mark.parametrize("file", ["result.json", "run.json"])
def test_a_record_that_is_nested_without_end(tmp_path, file):
    record = json.loads((STORED / "result.json").read_text())
    (tmp_path / "result.json").write_text(json.dumps({**record, "status": "running"}))
    (tmp_path / file).write_text("[" * 200_000)
    assert "nested too deeply" in call("stop", tmp_path, status=2)[1]


async def test_an_open_attempt_that_neither_the_folder_nor_the_hosts_can_place(tmp_path):
    record = json.loads((STORED / "result.json").read_text())
    record["status"] = "running"
    record["attempts"][-1].update(ended_at=None, cause=None, action=None)
    (tmp_path / "result.json").write_text(json.dumps(record))
    with pytest.raises(BadInput, match=r"neither a run\.json"):
        await run_job(await provision("localhost"), Job(["true"]), tmp_path, checks=None)
    assert len(json.loads((tmp_path / "result.json").read_text())["attempts"]) == len(record["attempts"])


@pytest.mark.parametrize(
    ("start", "repeated", "end"),
    [("", "[", ""), ("a[", "1,", "1]"), ("a", " 1", ""), ("[", "{},", "{}]"), ("[", '"a",', '"a"]')],
)
def test_a_host_list_of_16_mib_is_refused_within_a_gigabyte(tmp_path, start, repeated, end):
    (tmp_path / "hosts").write_text(start + repeated * ((16 * 2**20 - 10) // len(repeated)) + end)
    limited = ["prlimit", f"--data={2**30}", PROGRAM, "hosts", tmp_path / "hosts"]
    done = subprocess.run(limited, capture_output=True, text=True)
    assert (done.returncode, "the limit of" in done.stderr) == (2, True), done.stderr[-300:]
