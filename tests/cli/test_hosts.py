import json
import subprocess
import sys

import pytest
from click.testing import CliRunner

from prefect_horovod.cli.hosts import hosts
from prefect_horovod.model.errors import BadInput


def run(*arguments):
    return CliRunner().invoke(hosts, arguments, catch_exceptions=False).output


def test_json_has_exactly_names_and_slots():
    assert json.loads(run("ml@n1:8,n2", "--json")) == [
        {"name": "n1", "slots": 8},
        {"name": "n2", "slots": None},
    ]


def test_the_table_has_a_column_for_users_only_if_there_are_any():
    assert run("gpu-01:8,b") == "HOST    SLOTS\ngpu-01  8\nb       auto\n"
    assert run("ml@a:8,b") == "HOST  SLOTS  USER\na     8      ml\nb     auto   -\n"


@pytest.mark.parametrize("arguments", [["-oProxyCommand=x"], ["--", "-a"], ["--json", "-a:4"], ["--jsn"]])
def test_a_name_that_starts_with_a_dash_is_refused(arguments):
    with pytest.raises(BadInput, match="starts with '-'"):
        run(*arguments)


def test_it_imports_nothing_heavy():
    script = """
import sys, prefect_horovod.cli.hosts as m
m.hosts(['a'], standalone_mode=False)
print(*sys.modules)
"""
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True, timeout=60).split())
    assert loaded & {"click", "prefect", "asyncssh", "boto3"} == {"click"}
