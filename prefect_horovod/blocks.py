"""The block that stores a cluster. A server finds it through the `prefect.collections` entry point."""

from typing import TYPE_CHECKING, Any

from prefect.blocks.core import Block
from pydantic import ConfigDict, Field, SecretStr, field_validator, model_validator

from prefect_horovod.hosts import Allocation, AnyHostSource, HostSource, provision, source_for
from prefect_horovod.hosts.parsing import MAX_HOSTS
from prefect_horovod.model.base import document_fields
from prefect_horovod.model.host import SSHSettings
from prefect_horovod.model.text import mend_pasted_key

__all__ = ["Cluster"]


class Cluster(Block):
    """Hosts to train on with prefect-horovod: where their names come from, how to log in, and the spares.

    Example:
        from prefect_horovod import Cluster, SSHSettings

        cluster = Cluster(source="gpu[01-16]:8", spares="gpu17:8", ssh=SSHSettings(user="ubuntu"))
        # Give it to the task provision_hosts. Keep it with cluster.save("mine"), for Cluster.load("mine").
    """

    _block_type_name = "Horovod Cluster"
    _block_type_slug = "horovod-cluster"
    _code_example = (
        '```python\nfrom prefect_horovod import Cluster\n\ncluster = Cluster.load("BLOCK_NAME")\n```'
    )

    # The checksum of the block's schema covers the first paragraph above, and every field's description.
    model_config = ConfigDict(hide_input_in_errors=True)

    source: AnyHostSource = Field(title="Host source", description="Where the hosts' names come from.")
    ssh: SSHSettings = Field(
        default_factory=SSHSettings,
        title="SSH",
        description="How to log in. What is left unset comes from the worker's own keys, agent and ~/.ssh.",
    )
    spares: str | None = Field(
        default=None,
        title="Spares",
        description="Hosts that can replace a broken one: a list such as gpu[17-18]:8, or a file's path.",
    )
    count: int | None = Field(
        default=None,
        ge=1,
        le=MAX_HOSTS,
        title="Hosts to use",
        description="Wait until the source lists this many; the rest become spares. Unset: all of them.",
    )
    wait: float = Field(default=600, ge=0, title="Wait", description="Seconds to wait for that many hosts.")

    if TYPE_CHECKING:
        # The fields as they can be given: a source may be a string, or a subclass of the user's.
        def __init__(
            self,
            *,
            source: HostSource | str,
            ssh: SSHSettings = ...,
            spares: str | None = ...,
            count: int | None = ...,
            wait: float = ...,
        ) -> None: ...

    async def provision(self) -> Allocation:
        """The hosts that the source lists now."""
        return await provision(
            self.source, ssh=self.ssh, spares=self.spares, count=self.count, wait=self.wait
        )

    @model_validator(mode="before")
    @classmethod
    def _has_no_stray_field(cls, data: Any) -> Any:
        # A block keeps unknown fields, so a misplaced `password=` would be stored as plain text.
        for name in data if isinstance(data, dict) else ():
            if name not in cls.model_fields and name != "block_type_slug" and not name.startswith("_"):
                hint = f"give it as ssh=SSHSettings({name}=...)" if name in SSHSettings.model_fields else None
                fields = ", ".join(cls.model_fields)
                raise ValueError(f"a Cluster has no field {name!r}: {hint or f'its fields are {fields}'}")
        return data

    @field_validator("source", mode="before")
    @classmethod
    def _takes_a_spec(cls, source: object) -> object:
        return source_for(source) if isinstance(source, str) else source

    @field_validator("ssh")
    @classmethod
    def _mends_a_pasted_key(cls, ssh: SSHSettings) -> SSHSettings:
        # The UI's field for a secret has one line, so a key that is pasted there loses its line ends.
        pasted = ssh.private_key.get_secret_value() if ssh.private_key else ""
        if not pasted or "\n" in pasted.strip():
            return ssh
        return ssh.model_copy(update={"private_key": SecretStr(mend_pasted_key(pasted))})


document_fields(Cluster)
