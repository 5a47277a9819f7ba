"""Imports the release's flows, and all that its manual and examples import of ours: examples.py RELEASE"""

import importlib
import re
import sys
from pathlib import Path

release = Path(sys.argv[1])
sys.path.insert(0, str(release / "flows"))
for flow in sorted(release.glob("flows/*.py")):
    print(importlib.import_module(flow.stem).__name__)
for page in [release / "README.md", *release.glob("docs/*.md"), release / "examples/demo.py"]:
    for line in re.findall(r"(?m)^from prefect_horovod(?!\.airflow).* import .*", page.read_text()):
        exec(line)
