"""Keeps mpirun from handing the launch to a batch scheduler in whose allocation we run."""

from collections.abc import Mapping

HIDDEN_PREFIXES = (
    *("SLURM_", "PBS_", "LSB_", "LSF_", "SGE_", "PE_HOSTFILE", "LOADL_", "COBALT_"),
    # What schedulers and their modules set in order to steer MPI.
    *("HYDRA_BOOTSTRAP", "HYDRA_LAUNCHER", "HYDRA_RMK", "HYDRA_HOST_FILE"),
    *("OMPI_MCA_plm", "OMPI_MCA_ras", "OMPI_MCA_orte_default_hostfile", "PRTE_MCA_plm", "PRTE_MCA_ras"),
    # A launcher that srun or mpirun started is a rank itself.
    *("PMI_", "OMPI_COMM_WORLD_", "PMIX_RANK", "PMIX_NAMESPACE", "PMIX_SERVER_", "PMIX_HOSTNAME"),
    *("PMIX_DSTORE_", "PMIX_GDS_MODULE", "PMIX_PTL_MODULE", "PMIX_SECURITY_MODE", "PMIX_SYSTEM_TMPDIR"),
)
HARMLESS = (
    *("SLURM_JOB_ID", "SLURM_JOB_NAME", "SLURM_ARRAY_JOB_ID", "SLURM_ARRAY_TASK_ID"),
    *("SLURM_SUBMIT_DIR", "SLURM_TMPDIR", "SLURM_CONF", "PBS_JOBID", "PBS_O_WORKDIR", "LSB_JOBID"),
)
"""Scripts name their files by these, and no library takes them to mean that the scheduler started it."""


def returned_to_ranks(inherited: Mapping[str, str], own: Mapping[str, str]) -> dict[str, str]:
    """Of what mpirun doesn't see: the harmless, and what the job sets by name."""
    harmless = {name: inherited[name] for name in HARMLESS if name in inherited}
    return harmless | {name: value for name, value in own.items() if name.startswith(HIDDEN_PREFIXES)}
