"""The rank wrapper's entry point, run as a file from the job's copy of the agent."""

import os
import sys

if __name__ == "__main__":
    package = os.path.dirname(os.path.abspath(__file__))
    sys.path.insert(0, os.path.dirname(package))
    __import__(os.path.basename(package) + ".runtime.main", fromlist=["main"]).main()
