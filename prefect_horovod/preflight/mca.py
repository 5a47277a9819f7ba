"""Open MPI's settings. It ignores a name that it doesn't know, without a word."""

import difflib
from collections.abc import Collection, Mapping, Sequence

from prefect_horovod.launch.mpi.options import exported, parse_options
from prefect_horovod.model.cause import Finding
from prefect_horovod.preflight.findings import finding

_PREFIXES = ("OMPI_MCA_", "PRTE_MCA_")


def mca_settings(options: Sequence[str], variables: Mapping[str, str]) -> dict[str, str]:
    """By the names that the user wrote. mpirun's options outweigh variables."""
    merged = {**variables, **exported(options)}
    settings = {name.split("_", 2)[2]: value for name, value in merged.items() if name.startswith(_PREFIXES)}
    given = (option for option in parse_options(options).values() if option.is_parameter)
    return settings | {option.values[0]: option.values[1] for option in given if "pmix" not in option.flag}


def mca_findings(names: Collection[str], known: Collection[str], mpi: str) -> list[Finding]:
    """Only a warning: a setting for a part that this build lacks does no harm."""
    findings = []
    for name in names:
        # Version 5 takes the runtime's parameters under their old names too.
        if name not in known and name.replace("orte_", "prte_").replace("plm_rsh_", "plm_ssh_") not in known:
            close = difflib.get_close_matches(name[:100], known, 1, 0.75)
            summary = f"{mpi} lists no MCA parameter {name}, and ignores a name that it doesn't know"
            summary += f": did you mean {close[0]}?" if close else "."
            fix = f"Write {close[0]}." if close else "Remove it, or find its name in `ompi_info --all`."
            findings.append(finding("mca", "warning", "toolchain", summary, fix))
    return findings
