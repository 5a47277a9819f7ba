"""Where ranks go, which network they use, and the command line for each MPI."""
