"""Ranks started by mpirun: Open MPI's or MPICH's."""
