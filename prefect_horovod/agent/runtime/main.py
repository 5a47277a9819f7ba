"""What `RANK_COMMAND` and `ALL_RANKS_COMMAND` run."""

import os
import sys

from .rank import FOLDER_VARIABLE, rank_of_mpirun, run_rank
from .state import AttemptFolder


def main() -> None:
    attempt = AttemptFolder(os.environ[FOLDER_VARIABLE])
    if sys.argv[1:] == ["all"]:
        from .direct import run_all_ranks

        sys.exit(run_all_ranks(attempt))
    sys.exit(run_rank(attempt, rank_of_mpirun()))
