"""What the page on causes promises."""

import re
from pathlib import Path
from typing import get_args

from diagnose.helpers import explained

from prefect_horovod.model.cause import Category

PAGE = (Path(__file__).parents[2] / "docs" / "causes.md").read_text()


def test_the_example_runs(capsys):
    (example,) = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    exec(compile(example, "causes.md", "exec"), {})
    assert capsys.readouterr().out == "network [3]\n"


def test_every_category_is_listed_with_signs_that_name_it():
    rows = dict(re.findall(r"^\| `(\w+)` \|([^|]*)\|", PAGE, re.MULTILINE))
    assert tuple(rows) == get_args(Category)
    for category, signs in rows.items():
        for sign in re.findall(r"`(.*?)`", signs):
            assert explained(sign).category == category, sign
