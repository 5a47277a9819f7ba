"""`help()` is enough for each public name, and editors and mypy see a job's fields."""

import ast
import builtins
import inspect
import pydoc
import re
import subprocess
import symtable
import sys
import textwrap

import pytest
from pydantic import BaseModel, Field

import prefect_horovod
from prefect_horovod import Cluster, Job, Policy, hosts, tasks
from prefect_horovod.model.result import Attempt, Rank

PUBLIC = {
    **{name: getattr(module, name) for module in (prefect_horovod, tasks) for name in module.__all__},
    **{
        name: source
        for name in hosts.__all__
        if isinstance(source := getattr(hosts, name), type) and issubclass(source, hosts.HostSource)
    },
}
MODELS = [each for each in PUBLIC.values() if isinstance(each, type) and issubclass(each, BaseModel)]
# The other examples that use hosts only define a function or a flow.
NEEDS_HOSTS = {"run_job"}


def shown(thing):
    return pydoc.plain(pydoc.render_doc(thing))


def example(name):
    _, heading, text = inspect.cleandoc(PUBLIC[name].__doc__).partition("\nExample:\n")
    assert heading, f"{name} has no example"
    return textwrap.dedent(re.sub(r"(?m)^ *```.*\n?", "", text))


def undefined_names(code):
    scopes = [top := symtable.symtable(code, "example", "exec")]
    for scope in scopes:
        scopes += scope.get_children()
    defined = {each.get_name() for each in top.get_symbols() if each.is_assigned() or each.is_imported()}
    used = {each.get_name() for scope in scopes for each in scope.get_symbols() if each.is_global()}
    return used - defined - set(dir(builtins))


@pytest.mark.parametrize("name", PUBLIC)
def test_it_says_what_it_is_and_has_an_example_that_works(name, tmp_path, monkeypatch):
    first_line = PUBLIC[name].__doc__.splitlines()[0]
    assert first_line.endswith(".")
    assert first_line in shown(PUBLIC[name])
    code = example(name)
    assert re.search(rf"\b{name}\b", code)
    assert undefined_names(code) == set()
    program = ast.parse(code)
    if name in NEEDS_HOSTS:
        program.body = [line for line in program.body if isinstance(line, ast.Import | ast.ImportFrom)]
    monkeypatch.chdir(tmp_path)
    exec(compile(program, name, "exec"), {"__name__": __name__})


@pytest.mark.parametrize("name", [name for name, each in PUBLIC.items() if not isinstance(each, type)])
def test_a_function_explains_each_argument(name):
    text = PUBLIC[name].__doc__
    assert [each for each in inspect.signature(PUBLIC[name]).parameters if f" {each}: " not in text] == []


@pytest.mark.parametrize("model", [*MODELS, Attempt, Rank], ids=lambda model: model.__name__)
def test_a_model_explains_each_field_but_keeps_its_schema_short(model):
    text = " ".join(shown(model).replace("|", " ").split())
    for name, field in model.model_fields.items():
        assert field.description, name
        assert f"{name}: {' '.join(field.description.replace('|', ' ').split())}" in text
    assert model.model_json_schema()["description"] == model.__doc__.splitlines()[0]


def test_dir_shows_the_public_names_and_imports_none():
    code = "import sys, prefect_horovod as p; print(*dir(p)); assert 'pydantic' not in sys.modules"
    listed = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {name for name in listed if not name.startswith("__")} == set(prefect_horovod.__all__)


def test_a_model_has_its_signature_before_its_first_use():
    Policy()

    class Unused(Policy):
        more: int = Field(default=1)

    assert list(inspect.signature(Unused).parameters) == [*Policy.model_fields, "more"]


def test_a_job_shows_its_fields_to_inspect():
    command, *others = inspect.signature(Job).parameters.values()
    assert [each.name for each in (command, *others)] == list(Job.model_fields)
    assert (command.kind, {each.kind for each in others}) == (
        command.POSITIONAL_OR_KEYWORD,
        {command.KEYWORD_ONLY},
    )
    assert Job(["python", "train.py"], workdir="/w") == Job(command=["python", "train.py"], workdir="/w")


@pytest.mark.parametrize("model", [Job, Cluster])
def test_the_arguments_that_type_checkers_see_are_the_fields(model):
    source = ast.parse(inspect.getsource(model))
    declared = next(node.args for node in ast.walk(source) if getattr(node, "name", "") == "__init__")
    assert [each.arg for each in declared.args[1:] + declared.kwonlyargs] == list(model.model_fields)


TYPED = """
from prefect.blocks.system import Secret
from pydantic import SecretStr

from prefect_horovod import Job, Policy, Progress
from prefect_horovod import Jobb  # attr-defined

Job(["python", "train.py"], workdir="/fsx", progress=Progress(pattern="(.)"), hang_timeout=60)
Job(command=["python"], env={"A": "b"}, secrets={"KEY": "text", "TOKEN": Secret(value=SecretStr("text"))})
Job(["python"], work_dir="/fsx")  # call-arg
Job(["python"], processes="8")  # arg-type
Job(["python"], launcher="srun")  # arg-type
Job(workdir="/fsx")  # call-arg
Job(["python"]).work_dir  # attr-defined
Policy(retry=3)  # call-arg
"""


@pytest.mark.slow
def test_mypy_refuses_a_wrong_field_and_takes_the_examples(tmp_path):
    (tmp_path / "typed.py").write_text(TYPED)
    for name, thing in PUBLIC.items():
        if "Example:" in thing.__doc__:
            (tmp_path / f"example_{name}.py").write_text(example(name))
    command = [sys.executable, "-m", "mypy", "--config-file=", "--check-untyped-defs", "."]
    said = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    lines = enumerate(TYPED.splitlines(), 1)
    expected = [(f"typed.py:{number}", line.split("# ")[1]) for number, line in lines if "# " in line]
    assert re.findall(r"(?m)^(\S+): error: .*\[([\w-]+)\]$", said) == expected, said
