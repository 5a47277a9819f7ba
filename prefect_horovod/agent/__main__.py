"""What `RANK_COMMAND` and `ALL_RANKS_COMMAND` run, as a file from the job's copy of the agent."""

import os
import sys

if __name__ == "__main__":
    package = os.path.dirname(os.path.abspath(__file__))
    sys.path.insert(0, os.path.dirname(package))
    module = ".runtime.direct" if sys.argv[1:] == ["all"] else ".runtime.rank"
    sys.exit(__import__(os.path.basename(package) + module, fromlist=["main"]).main())
