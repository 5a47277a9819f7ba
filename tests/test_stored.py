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


@pytest.mark.parametrize(
    ("file", "read"),
    [
        ("run/result.json", lambda path: RunFolder(path.parent).read_result()),
        ("run/run.json", lambda path: read_stored(RunFolder(path.parent))),
        ("quarantine/n2.json", lambda path: QuarantineFolder(path.parent).records()[0]),
        ("cluster.json", lambda path: Cluster.model_validate_json(path.read_text())),
    ],
)
@pytest.mark.parametrize("release", sorted(path.name for path in STORED.iterdir()))
def test_it_opens_whole(release, file, read):
    path = STORED / release / file
    assert_whole(json.loads(path.read_text()), read(path).model_dump(mode="json"))
