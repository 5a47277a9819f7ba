"""Run as a script after a log-in: becomes a Python with the variables of the container's entry point."""

import json
import os
import sys

if __name__ == "__main__":
    with open(sys.argv[1]) as file:
        variables = json.load(file)
    os.execve(sys.executable, [sys.executable, *sys.argv[2:]], {**os.environ, **variables})
