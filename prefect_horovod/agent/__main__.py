"""What mpirun starts for each rank, as a file from the job's copy of the agent."""

import gc
import os
import sys

if __name__ == "__main__":
    package = os.path.dirname(os.path.abspath(__file__))
    sys.path.insert(0, os.path.dirname(package))
    gc.disable()  # Imports leave no garbage to look for.
    rank = __import__(os.path.basename(package) + ".runtime.rank", fromlist=["main"])
    gc.enable()
    rank.main()
