"""The provider for Airflow 3. The operators are in `prefect_horovod.airflow.operators`."""

from importlib.metadata import version
from typing import Any


def get_provider_info() -> dict[str, Any]:
    """Airflow calls this while it starts, so this module must not import Airflow."""
    return {
        "package-name": "prefect-horovod",
        "name": "Horovod",
        "description": "Multi-node training under mpirun: it finishes, or says which rank failed and why.",
        "versions": [version("prefect-horovod")],
        "operators": [{"integration-name": "Horovod", "python-modules": [f"{__name__}.operators"]}],
    }
