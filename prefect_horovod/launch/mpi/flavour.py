"""Which MPI an mpirun belongs to."""

import re
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Flavour:
    """An MPI's family and version."""

    family: Literal["Open MPI", "MPICH"]
    version: str

    @property
    def is_mpich(self) -> bool:
        return self.family == "MPICH"

    @property
    def major(self) -> int:
        return int(self.version.split(".")[0])

    def __str__(self) -> str:
        return f"{self.family} {self.version}"


def detect(banner: str) -> Flavour | None:
    """From what `mpirun --version` prints."""
    if found := re.search(r"\((?:Open MPI|OpenRTE)\) (\d+\.[\w.]+)", banner):
        return Flavour("Open MPI", found[1])
    if found := re.search(r"HYDRA build details:\s+Version:\s+(\d+\.[\w.]+)", banner):
        return Flavour("MPICH", found[1])
    return None
