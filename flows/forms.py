"""The fields that the flows' run forms share."""

from typing import Annotated, Any

from prefect.blocks.system import Secret
from prefect_horovod import Cluster
from pydantic import BaseModel, Field

VARIABLE = r"^[A-Za-z_][A-Za-z0-9_]*$"


def field(title: str, description: str, schema: dict[str, Any] | None = None, **limits: Any) -> Any:
    # Prefect titles a parameter with its name, whatever `title=` says.
    return Field(description=description, json_schema_extra={"title": title, **(schema or {})}, **limits)


def _any_case(pattern: str) -> str:
    return "".join(f"[{letter}{letter.lower()}]" if letter.isalpha() else letter for letter in pattern)


class SecretVariable(BaseModel):
    name: str = Field(title="Variable", pattern=VARIABLE, description="Its name in the ranks' environment.")
    secret: Secret[str] = Field(title="Secret block", description="The block that holds its value.")


SavedCluster = Annotated[Cluster, field("Cluster", "The saved Horovod Cluster block to run on.")]
Python = Annotated[
    str, field("Python", "The training environment's Python on the hosts: a name or a path.", min_length=1)
]
Setup = Annotated[
    str,
    field("Set-up", "Shell code that prepares the ranks' environment, such as: source /fsx/env/bin/activate"),
]
# A run's parameters are stored as plain text, so it is the server that must refuse a secret, by this schema.
_SECRET_NAME = _any_case("SECRET|PASSWORD|PASSWD|PASSPHRASE|AUTH_STRING|TOKEN|_KEYS?|APIKEY")
_HARMLESS_NAME = _any_case(
    "(^|_)(BOS|EOS|EOD|EOT|PAD|UNK|MASK|CLS|SEP|START|END|STOP|SPECIAL|IMAGE)_TOKEN"
    "|(^|_)(METRIC|MONITOR|LOSS|SORT|LABEL|TEXT|INPUT|OUTPUT|TARGET|PARTITION)_KEY"
    "|_(DIR|FOLDER|PATH|FILE|NAME|TYPE|COUNT|LIMIT|SIZE|LENGTH|BUDGET|TTL)$"
)
_REFUSED_NAME = {"pattern": f"({_SECRET_NAME})([^A-Za-z]|$)", "not": {"pattern": _HARMLESS_NAME}}
Variables = Annotated[
    dict[str, str],
    field(
        "Variables",
        'For the ranks, as {"NAME": "value"}. A name that says it is secret is refused: use Secrets.',
        {"propertyNames": {"pattern": VARIABLE, "not": _REFUSED_NAME}},
    ),
]
Secrets = Annotated[
    list[SecretVariable], field("Secrets", "Variables whose values come from Secret blocks, and are masked.")
]
LogStorage = Annotated[
    str,
    field(
        "Log storage",
        "A storage block for whole logs, as TYPE/NAME, such as s3-bucket/logs. Empty: none.",
        pattern=r"^([a-z0-9-]+/[a-z0-9-]+)?$",
    ),
]


def secret_values(secrets: list[SecretVariable]) -> dict[str, Secret[str]]:
    return {each.name: each.secret for each in secrets}
