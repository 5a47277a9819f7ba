"""mpirun's command line and host file."""

import shlex
from collections.abc import Sequence

from prefect_horovod.agent.runtime.rank import RANK_COMMAND
from prefect_horovod.launch.mpi.options import (
    BINDING,
    DAEMONS_NETWORK,
    MAPPING,
    RANKING,
    Option,
    by_topic,
    parse_options,
)
from prefect_horovod.launch.plan import MpiPlan, Plan

PRESET_TOPICS = (MAPPING, RANKING, BINDING, DAEMONS_NETWORK)
"""Options of ours that a variable or a parameter file replaces too."""


def hostfile(plan: Plan) -> str:
    line = "{}:{}\n" if _mpi(plan).flavour.is_mpich else "{} slots={}\n"
    return "".join(line.format(host.address, len(host.ranks)) for host in plan.hosts)


def mpirun_command(plan: Plan, options: Sequence[str], relay: str, hostfile_path: str) -> list[str]:
    """`options` are the user's. `relay` and `hostfile_path` are paths on the first host."""
    mpi = _mpi(plan)
    theirs = parse_options([*mpi.preset, *options])
    if mpi.flavour.is_mpich:
        # The shell runs the relay, whose folder may be noexec. +x undoes the -x that is meant for ssh.
        program = ["env", f"HYDRA_LAUNCHER_EXTRA_ARGS=+x {relay}", mpi.mpirun]
        needed, defaults = _mpich(plan, hostfile_path)
    else:
        program = [mpi.mpirun]
        needed, defaults = _open_mpi(plan, relay, hostfile_path)
    if _asks_for_cores(theirs):
        defaults.pop(BINDING, None)
    merged = needed | defaults | theirs | needed
    # The wrapper sets variables. Each host has the job's environment, so MPICH needs no -x to forward one.
    kept = [o for o in merged.values() if not (o.variable or (o.flag == "-x" and mpi.flavour.is_mpich))]
    return [*program, *(word for option in kept for word in option.words), *RANK_COMMAND]


def relayed_command(arguments: Sequence[str], plan: Plan) -> tuple[str, str] | None:
    """The host and the command for /bin/sh, out of what mpirun passed to its "ssh"."""
    names = {host.address: host.name for host in plan.hosts}
    for position, argument in enumerate(arguments):
        if argument in names:
            command = " ".join(arguments[position + 1 :])
            if "if ( $?" in command:  # Open MPI writes for the user's log-in shell, here csh.
                command = f'exec "$(command -v tcsh || command -v csh)" -fc {shlex.quote(command)}'
            return names[argument], command
    return None


def _mpi(plan: Plan) -> MpiPlan:
    assert plan.mpi, "the plan is for another method"
    return plan.mpi


def _asks_for_cores(options: dict[str, Option]) -> bool:
    """Open MPI refuses these together with `--bind-to none`."""
    mapping = options[MAPPING].values[0].lower() if MAPPING in options else ""
    flags = {"cpus-per-proc", "cpus-per-rank", "cpu-list", "cpu-set"}
    return ":pe" in mapping or ",pe" in mapping or not flags.isdisjoint(options)


def _open_mpi(plan: Plan, relay: str, hostfile_path: str) -> tuple[dict[str, Option], dict[str, Option]]:
    """The options that we can't do without, and those that the user may replace."""
    flag, runtime, shell = (
        ("--prtemca", "prte", "ssh") if _mpi(plan).flavour.major >= 5 else ("--mca", "orte", "rsh")
    )
    needed = [
        Option("-np", (str(plan.size),)),
        Option("--hostfile", (hostfile_path,)),
        Option("--allow-run-as-root"),
        Option("--leave-session-attached"),
        Option(flag, ("plm", shell)),
        Option(flag, (f"plm_{shell}_agent", f"/bin/sh {relay}")),
        Option(flag, (f"plm_{shell}_no_tree_spawn", "1")),
        # With more hosts than this, 128 by default, mpirun crashes.
        Option(flag, (f"plm_{shell}_num_concurrent", str(max(128, len(plan.hosts))))),
        # The supervisor ends the job, after it has taken the other ranks' stacks.
        Option(flag, (f"{runtime}_allowed_exit_without_sync", "1")),
    ]
    defaults = [
        Option(f"--{MAPPING}", ("slot",)),
        Option(f"--{BINDING}", ("none",)),
        Option(flag, (f"{runtime}_keep_fqdn_hostnames", "1")),
    ]
    if len(plan.hosts) > 1:
        defaults.append(Option(flag, (DAEMONS_NETWORK, _daemons_network(plan))))
    return by_topic(needed), by_topic(defaults)


def _daemons_network(plan: Plan) -> str:
    """All daemons get one value, so it is what the hosts have in common: a subnet, or else a name."""
    interfaces = [host.interface for host in plan.hosts if host.interface]
    subnets = dict.fromkeys(str(interface.network) for interface in interfaces)
    if len(subnets) > 1 and len({interface.name for interface in interfaces}) == 1:
        return interfaces[0].name
    return ",".join(subnets)


def _mpich(plan: Plan, hostfile_path: str) -> tuple[dict[str, Option], dict[str, Option]]:
    needed = [
        Option("-np", (str(plan.size),)),
        Option("-f", (hostfile_path,)),
        Option("-rmk", ("user",)),
        Option("-launcher", ("ssh",)),
        Option("-launcher-exec", ("/bin/sh",)),
    ]
    defaults = [Option("-localhost", (plan.hosts[0].address,)), Option("-genvnone")]
    return by_topic(needed), by_topic(defaults)
