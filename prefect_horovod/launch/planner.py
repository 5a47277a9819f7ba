"""Asks the hosts what they have, and plans the launch."""

from collections.abc import Mapping, Sequence

from prefect_horovod.hosts import Allocation
from prefect_horovod.launch import schedulers
from prefect_horovod.launch.gpus import VISIBLE, gpu_share
from prefect_horovod.launch.inner_launchers import separate_trainings
from prefect_horovod.launch.mpi.command import PRESET_TOPICS
from prefect_horovod.launch.mpi.flavour import Flavour, detect
from prefect_horovod.launch.mpi.options import Option, parse_options, parse_parameters
from prefect_horovod.launch.network import Network, candidate_networks
from prefect_horovod.launch.placement import follow_policy, place_ranks, slots_of
from prefect_horovod.launch.plan import HostPlan, Plan
from prefect_horovod.launch.survey import Survey
from prefect_horovod.launch.variables import LIBRARY_PATH, add_variables
from prefect_horovod.model.cause import Cause
from prefect_horovod.model.errors import BadInput, Failure
from prefect_horovod.model.job import Job
from prefect_horovod.remote.connection import AgentConnection
from prefect_horovod.remote.failures import raise_for
from prefect_horovod.remote.pool import ask_all

_PROBE_TIMEOUT = 2


async def plan_launch(
    connections: Sequence[AgentConnection],
    allocation: Allocation,
    job: Job,
    environment: str,
    network: Network | None = None,
) -> Plan:
    """`connections` lead to the allocation's hosts, whose agents have the job's `environment` prepared.

    Raises Failure or BadInput.
    """
    options = parse_options(job.mpirun_options)
    exported = dict(option.variable for option in options.values() if option.variable)
    surveys = await _survey(connections, job, environment)
    first = surveys[connections[0].name]
    flavour = _flavour(connections[0].name, job, first)
    preset = _preset(flavour, surveys, options)

    granted = allocation.slurm.gpus if allocation.slurm else {}
    shares = {
        name: gpu_share(survey.gpus, (survey.variables | exported).get(VISIBLE), granted.get(name))
        for name, survey in surveys.items()
    }
    gpus = {name: share.count for name, share in shares.items()}
    placed = place_ranks(allocation.hosts, gpus, job.processes)
    if not flavour.is_mpich:
        slots = {host.name: slots_of(host, gpus[host.name]) for host in allocation.hosts}
        placed = follow_policy(placed, slots, preset | options)

    if refusal := separate_trainings(job, list(map(len, placed.values()))):
        raise Failure(refusal)

    if len(placed) == 1:
        network = {}
    elif network is None or not network.keys() >= placed.keys():
        network = await _pick_network(
            [connection for connection in connections if connection.name in placed], job
        )

    slurm = {"SLURM_JOB_ID": allocation.slurm.job_id} if allocation.slurm else {}
    plan = Plan(
        flavour=flavour,
        # Called by its path, Open MPI puts its own folders first in the ranks' search paths.
        mpirun=first.mpirun if first.mpirun and "/" in job.mpirun else job.mpirun,
        hosts=[
            HostPlan(
                name=name,
                ranks=ranks,
                interface=network.get(name),
                gpus=gpus[name],
                variables=exported | shares[name].variables,
                defaults=slurm | schedulers.returned_to_ranks(surveys[name].variables, job.env),
            )
            for name, ranks in placed.items()
        ],
        preset=[word for topic in PRESET_TOPICS if topic in preset for word in preset[topic].words],
        unset=list(schedulers.HIDDEN_PREFIXES),
    )
    add_variables(plan, surveys, preset | options | parse_parameters(flavour.major, {}, exported))
    return plan


async def _survey(connections: Sequence[AgentConnection], job: Job, environment: str) -> dict[str, Survey]:
    read = [VISIBLE, LIBRARY_PATH, *schedulers.HARMLESS]
    answers = await ask_all(
        connections,
        lambda connection: connection.call(
            "survey.for_launch",
            name=environment,
            mpirun=job.mpirun,
            leads=connection is connections[0],
            read=read,
        ),
    )
    return {name: Survey.model_validate(answer) for name, answer in raise_for(answers).items()}


def _flavour(host: str, job: Job, survey: Survey) -> Flavour:
    if flavour := detect(survey.banner):
        return flavour
    if survey.mpirun:
        said = survey.banner.strip().splitlines()[:1] or ["nothing"]
        summary = f"{survey.mpirun} on {host} is neither Open MPI's nor MPICH's: --version says {said[0]}"
    else:
        summary = f"{job.mpirun} was not found on {host}."
    fix = "Install Open MPI or MPICH, and put it on the PATH with --setup, or give its path with --mpirun."
    raise Failure(Cause(category="toolchain", summary=summary, fix=fix, hosts=[host]))


def _preset(flavour: Flavour, surveys: Mapping[str, Survey], options: dict[str, Option]) -> dict[str, Option]:
    """The Open MPI parameters that the hosts' files and variables set. The first host's count most."""
    if flavour.is_mpich:
        if stray := next((option for option in options.values() if option.is_parameter), None):
            raise BadInput(f"{stray.flag} is an option of Open MPI, but the hosts' mpirun is {flavour}")
        return {}
    preset: dict[str, Option] = {}
    for survey in reversed(list(surveys.values())):
        preset |= parse_parameters(flavour.major, survey.parameter_files, survey.variables)
    return preset


async def _pick_network(connections: Sequence[AgentConnection], job: Job) -> Network:
    """Among several, the first on which every host reaches the first host."""
    candidates = candidate_networks(
        {connection.name: connection.machine for connection in connections}, job.interface
    )
    for network in candidates if len(candidates) > 1 else []:
        if await _all_reach(
            connections[1:], network[connections[0].name].address, connections[0].machine.ssh_port or 22
        ):
            return network
    return candidates[0]


async def _all_reach(connections: Sequence[AgentConnection], address: str, port: int) -> bool:
    reached = await ask_all(
        connections,
        lambda connection: connection.call(
            "machine.reaches", address=address, port=port, timeout=_PROBE_TIMEOUT
        ),
    )
    return all(reached.values.values())
