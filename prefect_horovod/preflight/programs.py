"""Whether the command, its script and mpirun are on every host, and the script is the same."""

from collections.abc import Iterator, Mapping

from prefect_horovod.launch.inner_launchers import separate_trainings
from prefect_horovod.model.cause import Finding
from prefect_horovod.model.job import Job
from prefect_horovod.preflight.facts import Facts, Programs
from prefect_horovod.preflight.findings import Fault, differences, from_cause, on_each

PATH_FIX = (
    "Install it, or put it on the PATH with --setup: a log-in without a terminal skips most of .bashrc."
)
_COPY_FIX = "Copy the code to every host with --upload, or keep it on a shared file system."


def program_findings(hosts: Mapping[str, Facts], job: Job) -> list[Finding]:
    found = {name: facts.programs for name, facts in hosts.items() if facts.programs}
    checksums = {name: f"sha256 {each.checksum[:12]}" for name, each in found.items() if each.checksum}
    script = next((each.script for each in found.values() if each.checksum), None)
    if refusal := separate_trainings(job, [facts.ranks for facts in hosts.values()]):
        return [from_cause("programs", refusal)]
    return on_each("programs", found, lambda programs: _faults(programs, job)) + differences(
        "programs", "error", "toolchain", f"The script {script}", checksums, _COPY_FIX
    )


def _faults(found: Programs, job: Job) -> Iterator[Fault]:
    program = job.command[0]
    if not found.exists:
        fix = f"Check its path and --workdir. {_COPY_FIX}" if "/" in program else PATH_FIX
        yield Fault("error", "toolchain", f"{program} was not found.", fix)
    elif not found.program:
        yield Fault("error", "toolchain", f"{program} is not executable.", "Run `chmod +x` on it.")
    elif found.interpreter:
        what = f"the first line of {program} names {found.interpreter!r}, which was not found."
        is_dos = found.interpreter.endswith("\r")
        yield Fault("error", "toolchain", what, "Save it with Unix line ends." if is_dos else PATH_FIX)
    elif found.runs_python and not found.python:
        yield Fault("error", "toolchain", "the command's Python was not found.", PATH_FIX)
    if found.script and not found.checksum:
        what = f"the script {found.script} is missing, or can't be read."
        yield Fault("error", "toolchain", what, f"Check its path and --workdir. {_COPY_FIX}")
    if not found.mpirun:
        yield Fault(
            "error", "toolchain", f"{job.mpirun} was not found.", f"{PATH_FIX} Or name it with --mpirun."
        )
