"""Each MPI starts the same jobs. Hosts have no keys for each other."""

import os
from pathlib import Path

import pytest

from prefect_horovod.hosts.slurm import SlurmJob

A, B, C = (f"worker.rack-{number}.training.us-east-1.compute.internal" for number in (1, 2, 3))
OPEN_MPI = pytest.mark.parametrize("mpi", ["system", "openmpi5"], indirect=True)


@pytest.fixture(scope="module")
def box(module_sandbox):
    """As awkward as a real cluster: names that are equal up to the first dot, docker0, unlike interfaces."""
    box = module_sandbox([A, B, C], interfaces={B: "ens5", C: "enp71s0"}, ssh_port=12345)
    for host in box.hosts:
        host.add_docker_bridge()
        host.firewall(12345, against="peers")
    return box


async def test_uneven_slots(mpi, box):
    seen = await mpi.launch(box, f"{A}:1,{B}:2,{C}:1")

    assert [rank["hostnames"] for rank in seen] == [[A, B, B, C]] * 4
    assert [rank["neighbours"] for rank in seen] == [[0], [1, 2], [1, 2], [3]]
    family, version = seen[3]["library"]
    assert family == ("MPICH" if mpi.name == "mpich" else "Open MPI")
    assert mpi.name != "openmpi5" or version[0] == 5
    assert {rank["cores"] for rank in seen} == {len(os.sched_getaffinity(0))}

    names = ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "NCCL_SOCKET_IFNAME"]
    assert [" ".join(rank["env"][name] for name in names) for rank in seen] == [
        "0 4 0 1 0 =eth0",
        "1 4 0 2 1 =ens5",
        "2 4 1 2 1 =ens5",
        "3 4 0 1 2 =enp71s0",
    ]
    [(address, _)] = {(rank["env"]["MASTER_ADDR"], rank["env"]["MASTER_PORT"]) for rank in seen}
    assert address == box[A].address


async def test_fewer_ranks_than_slots_each_with_its_own_hosts_environment(mpi, box):
    seen = await mpi.launch(box, f"{C}:1,{A}:4,{B}:4", processes=2, setup="export HERE=$(hostname)")
    assert seen[0]["hostnames"] == [rank["env"]["HERE"] for rank in seen] == [C, A]


async def test_localhost_with_more_ranks_than_cores(mpi, box):
    seen = await mpi.launch(box, "localhost:3", workdir=str(Path(__file__).parent))
    assert [rank["neighbours"] for rank in seen] == [[0, 1, 2]] * 3


async def test_a_schedulers_variables_dont_turn_mpirun_to_its_launcher(mpi, box):
    for tool in ("srun", "blaunch", "qrsh"):
        box.write(f"/opt/scheduler/{tool}", "#!/bin/sh\nexit 1\n")
    inherited = """export PATH=/opt/scheduler:$PATH
        export SLURM_JOBID=7 SLURM_JOB_ID=7 SLURM_NODELIST=gpu[1-2] SLURM_TASKS_PER_NODE='1(x2)'
        export SLURM_STEP_ID=0 SLURM_NTASKS=1 SLURM_ARRAY_TASK_ID=3 HYDRA_BOOTSTRAP=slurm PMI_RANK=9 PMI_FD=9
        export PBS_ENVIRONMENT=PBS_BATCH PBS_JOBID=7 PBS_NODEFILE=/absent LSB_JOBID=7 LSB_MCPU_HOSTS='gpu1 2'
        export SGE_ROOT=/opt/scheduler ARC=x JOB_ID=7 PE_HOSTFILE=/absent"""
    seen = await mpi.launch(
        box, f"{A},{B}", setup=inherited, env={"SLURM_MINE": "x"}, slurm=SlurmJob(job_id="7")
    )
    assert seen[0]["hostnames"] == [A, B]
    for rank in seen:
        kept = {name: value for name, value in rank["env"].items() if name.startswith("SLURM_")}
        assert kept == {"SLURM_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "3", "SLURM_MINE": "x"}


@OPEN_MPI
async def test_a_users_mpirun_line(mpi, box):
    line = """--allow-run-as-root -map-by node -bind-to hwthread:overload-allowed --tag-output
        -mca pml ob1 -mca btl ^openib -mca plm_rsh_no_tree_spawn 1 -mca btl_tcp_if_exclude lo,docker0
        -mca oob_tcp_if_exclude lo,docker0 -x NCCL_SOCKET_IFNAME=^docker0 -x PATH=/mine:/bin -x HOME"""
    seen = await mpi.launch(box, f"{A}:3,{B}:1", mpirun_options=line.split())

    assert seen[0]["hostnames"] == [A, B, A, A]
    assert [rank["env"]["LOCAL_RANK"] for rank in seen] == ["0", "0", "1", "2"]
    for rank in seen:
        assert rank["cores"] == 1
        assert (rank["env"]["NCCL_SOCKET_IFNAME"], rank["env"]["PATH"]) == ("^docker0", "/mine:/bin")


@OPEN_MPI
async def test_parameters_in_variables_and_files(mpi, box):
    excluded = "btl_tcp_if_exclude = lo,docker0\noob_tcp_if_exclude = lo,docker0\n"
    box.write("/srv/home/.openmpi/mca-params.conf", excluded)
    env = {"HOME": "/srv/home", "OMPI_MCA_hwloc_base_binding_policy": "hwthread"}
    seen = await mpi.launch(box, f"{A},{B}", env=env)
    assert [rank["cores"] for rank in seen] == [1, 1]


@pytest.mark.parametrize("mpi", ["mpich"], indirect=True)
async def test_a_users_mpich_line(mpi, box):
    line = "-iface eth0 -bind-to hwthread -genv NCCL_DEBUG INFO -x HOME -prepend-rank"
    seen = await mpi.launch(box, f"{A},{B}", mpirun_options=line.split())
    assert [(rank["cores"], rank["env"]["NCCL_DEBUG"]) for rank in seen] == [(1, "INFO")] * 2


async def test_a_second_network_of_routed_subnets(mpi, sandbox):
    box = sandbox(2)
    for number, host in enumerate(box.hosts, 1):
        host.run(f"""set -e; ip link add fast{number} link eth0 up type macvlan
            ip address add 10.9.{number}.5/24 dev fast{number}; ip route add 10.9.0.0/16 dev fast{number}""")
        host.firewall(against="peers")  # Closes the first network.
    seen = await mpi.launch(box, "n1,n2", interface="10.9.0.0/16")
    assert seen[0]["hostnames"] == ["n1", "n2"]
    assert seen[1]["env"]["MASTER_ADDR"] == "10.9.1.5"


async def test_a_user_with_tcsh_on_hosts_whose_tmp_is_noexec(mpi, sandbox):
    box = sandbox(2, user="alice", shell="tcsh")
    for host in box.hosts:
        host.run("mount -o remount,bind,noexec /tmp", root=True)
    seen = await mpi.launch(box, "n1,n2")
    assert seen[0]["hostnames"] == ["n1", "n2"]
