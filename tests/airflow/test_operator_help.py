"""`help()` is enough for the operators. Airflow has a Python of its own, so they are looked at there."""

import os
import subprocess

import pytest
from support.environments import built

PROGRAM = """
import inspect
from prefect_horovod.airflow import operators

for name in operators.__all__:
    exec(inspect.cleandoc(getattr(operators, name).__doc__.split("Example:")[1]))
launch = operators.HorovodLaunchOperator
arguments = {name for kind in (launch, launch.__base__) for name in inspect.signature(kind).parameters}
print("unexplained:", *sorted(name for name in arguments if f" {name}: " not in launch.__doc__))
"""


@pytest.mark.slow
def test_the_examples_work_and_each_argument_is_explained(tmp_path):
    command = [built("airflow") / "bin/python", "-c", PROGRAM]
    environment = {**os.environ, "AIRFLOW_HOME": str(tmp_path)}
    said = subprocess.check_output(command, env=environment, text=True, timeout=200)
    assert said.splitlines()[-1] == "unexplained: kwargs"
