"""What users stored with a release opens whole in every later one. Add to tests/stored; never change it."""

import json
from pathlib import Path

import pytest

from prefect_horovod import Cluster
from prefect_horovod.model.run_folder import RunFolder
from prefect_horovod.run.quarantine import QuarantineFolder
from prefect_horovod.run.state import read_stored

STORED = Path(__file__).with_name("stored")


def assert_whole(stored, opened):
    if isinstance(stored, dict):
        for name, value in stored.items():
            assert_whole(value, opened[name])
    elif isinstance(stored, list):
        for pair in zip(stored, opened, strict=True):
            assert_whole(*pair)
    else:
        assert opened == stored


def read_run(folder):
    """With what format 2 has moved back in its old place too."""
    run = read_stored(folder, folder.read_result()).model_dump(mode="json")
    launch = run["launch"]
    assert (run["phase"], launch["plan"]["method"]) == ("running", "mpi")
    return run | {
        "launch": launch
        | {"mpirun": launch["leader_command"], "plan": launch["plan"] | launch["plan"]["mpi"]}
    }


@pytest.mark.parametrize(
    ("file", "read"),
    [
        ("run/result.json", lambda path: RunFolder(path.parent).read_result().model_dump(mode="json")),
        ("run/run.json", lambda path: read_run(RunFolder(path.parent))),
        (
            "quarantine/n2.json",
            lambda path: QuarantineFolder(path.parent).records()[0].model_dump(mode="json"),
        ),
        ("cluster.json", lambda path: Cluster.model_validate_json(path.read_text()).model_dump(mode="json")),
    ],
)
@pytest.mark.parametrize("release", sorted(path.name for path in STORED.iterdir()))
def test_it_opens_whole(release, file, read):
    path = STORED / release / file
    assert_whole(json.loads(path.read_text()), read(path))
