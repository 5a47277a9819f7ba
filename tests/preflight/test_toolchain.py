import pytest
from preflight.helpers import PYTHON, found, install, only, preflight
from support.environments import built

from prefect_horovod.agent.protocol import Horovod, Imports, Programs, Python
from prefect_horovod.model.job import Job
from prefect_horovod.preflight.builds import build_findings
from prefect_horovod.preflight.collective import choose_stack
from prefect_horovod.preflight.facts import Toolchain

LIBMPI = "/usr/lib/libmpi.so.40"


@pytest.fixture(scope="module")
def box(module_sandbox):
    return module_sandbox(3)


async def test_each_host_that_differs_is_named_and_the_majority_is_not(sandbox):
    box = sandbox(6)
    box.write("train.py", "import helper\nprint('training')\n")
    box.write("helper.py", "import torch\ntry:\n    import optional\nexcept ImportError:\n    pass\n")
    for host in box.hosts[:5]:
        install(host, "site", "torch", "2.3.0" if host.name == "n1" else "2.4.0")
    box["n2"].write("/usr/local/bin/mpirun", "#!/bin/sh\necho 'mpirun (Open MPI) 4.0.3'\n")
    box["n3"].write("train.py", "import helper\nprint('an older copy')\n")
    box["n4"].run("rm /usr/bin/orted train.py")
    for host in box.hosts:
        python = built("python-oldest") / "bin/python3" if host.name == "n5" else PYTHON
        host.run(["sh", "-c", 'mkdir bin; ln -s "$0" bin/python', python])
    job = Job(["python", "train.py"], setup="PATH=~/bin:$PATH", env={"PYTHONPATH": "site"})
    report = await preflight(box, job)
    assert {(f.severity, f.category) for f in report.findings} == {("error", "toolchain")}
    expected = {
        "train.py is missing": ["n4"],
        "train.py differs": ["n3"],
        "orted": ["n4"],
        "imports torch": ["n6"],
        "version of python": ["n5"],
        "version of mpi": ["n2"],
        "version of torch": ["n1"],
    }
    assert len(report.findings) == len(expected)
    assert {w: f.hosts for f in report.findings for w in expected if w in f.summary} == expected
    assert report.versions["torch"] == {
        "2.4.0": ["n2", "n3", "n4", "n5"],
        "2.3.0": ["n1"],
        "not installed": ["n6"],
    }


@pytest.mark.parametrize(
    ("script", "command", "words"),
    [
        ("", ["no-such-python"], "no-such-python was not found"),
        ("#!/usr/bin/python3\r\n", ["./job"], "'/usr/bin/python3\\r'"),
        ("#!/usr/bin/env -S python3 -u\ndef f(:\n", ["./job"], "job, line 2"),
        ("", [PYTHON, "-m", "absent.train"], "imports absent"),
    ],
)
async def test_a_command_that_cannot_start(box, script, command, words):
    box.write("job", script)
    report = await preflight(box, Job(command), names=["n1"])
    assert found(report) == [("error", "toolchain", ["n1"])]
    assert words in report.cause.summary


async def test_a_script_that_finds_its_own_modules_is_not_stopped(box):
    box.write("job.py", "import sys\nsys.path.append('vendor')\nimport vendored\n")
    assert found(await preflight(box, Job([PYTHON, "job.py"]), names=["n1"])) == [
        ("warning", "toolchain", ["n1"])
    ]


async def test_expected_versions(box):
    install(box["n1"], "expected", "my_data", "1.2")
    job = Job([PYTHON], env={"PYTHONPATH": "expected"})
    report = await preflight(
        box, job, names=["n1"], expect={"python": ">=3.6", "my_data": "1.2", "mpi": "<4"}
    )
    assert found(report) == [("error", "toolchain", ["n1"])]
    assert "but <4 is expected" in report.cause.summary


async def test_horovod_s_real_build_is_compared_with_the_script_and_with_mpirun(box, training_python):
    box.write("fits.py", "import horovod.mxnet as hvd\n")
    box.write("other.py", "from project.train import main\n")
    box.write("project/train.py", "from . import model\n")
    box.write("project/model.py", "from horovod import torch\n")
    report = await preflight(box, Job([training_python, "fits.py"]))
    assert found(report) == []
    assert list(report.versions["horovod's build"]) == [f"mxnet, {next(iter(report.versions['mpi']))}"]

    job = Job([training_python, "other.py"], mpirun=str(built("mpich") / "bin/mpirun"))
    report = await preflight(box, job)
    assert found(report) == [("error", "toolchain", box.names)] * 2
    assert "built without torch" in report.findings[0].summary
    assert "but mpirun is MPICH" in report.findings[1].summary


async def test_a_conda_python_with_the_system_s_mpi_warns(box, training_python):
    """BERT hung in one run of four, after a loader's "can't start new thread"."""
    (packages,) = built("bert").glob("lib/*/site-packages")
    job = Job([str(built("python-newest") / "bin/python3")], env={"PYTHONPATH": str(packages)})
    report = await preflight(box, job, names=["n1"])
    assert found(report) == [("warning", "toolchain", ["n1"])]
    assert "mixes a conda Python with the system's MPI" in only(report, "toolchain").summary


async def test_open_mpi_5_knows_its_runtime_s_parameters(box):
    options = [
        "--prtemca",
        "plm_ssh_num_concurrent",
        "8",
        "--mca",
        "btl",
        "self,tcp",
        "--mca",
        "btl_tcp_link",
        "2",
    ]
    job = Job([PYTHON], mpirun=str(built("openmpi5") / "bin/mpirun"), mpirun_options=options)
    report = await preflight(box, job, names=["n1", "n2"])
    assert found(report) == [("warning", "toolchain", [])]
    assert "did you mean btl_tcp_links?" in only(report, "mca").summary


def toolchain(packages=None, imports=None, library=LIBMPI, banner="Open MPI v4.1.4, package", **horovod):
    python = Python(
        version="3.8.0",
        packages={"horovod": "0.28.1", "tensorflow": "2.9.0", **(packages or {})},
        imports=imports and Imports(needs=imports, mentions=imports),
        horovod=Horovod(**{"frameworks": ["tensorflow"], **horovod}),
        libraries={"horovod": library},
        banners={LIBMPI: banner},
    )
    programs = Programs(daemons=["orted"], script="train.py" if imports else None)
    return Toolchain(programs=programs, banner="mpirun (Open MPI) 4.1.4", python=python)


@pytest.mark.parametrize(
    ("facts", "severity", "words"),
    [
        (toolchain({"horovod": "0.23.0"}), "warning", "deadlock after an NCCL network error"),
        (toolchain({"mxnet": "1.9.1", "numpy": "1.26.4"}), "warning", "NumPy 1.24"),
        (toolchain(library=""), "error", "every rank would train alone"),
        (toolchain(library="libmpi.so.12"), "error", "libmpi.so.12, which was not found"),
        (toolchain(banner="Open MPI v3.1.6, package"), "warning", "loads Open MPI 3.1.6"),
        (toolchain(library=None), "unchecked", "couldn't tell"),
        (toolchain(nccl=False), "warning", "without NCCL"),
        (toolchain(built_against='{"tensorflow": "2.8.0"}'), "warning", "built against tensorflow 2.8.0"),
    ],
)
def test_bad_builds_and_combinations(facts, severity, words):
    (finding,) = build_findings({"n1": toolchain(), "n2": facts}, several_hosts=True)
    assert (finding.severity, finding.hosts) == (severity, ["n2"])
    assert words in finding.summary


def test_horovod_is_judged_unless_the_script_evidently_does_without():
    through_a_library = toolchain(imports=["numpy"], library="")
    through_a_library.python.imports.uses_libraries = True
    assert found(build_findings({"n1": through_a_library}, several_hosts=True)) == [
        ("error", "toolchain", ["n1"])
    ]
    assert build_findings({"n1": toolchain(imports=["torch.nn"], library="")}, several_hosts=True) == []


@pytest.mark.parametrize(
    ("imports", "built_for", "expected"),
    [
        (None, ["tensorflow"], "horovod.tensorflow"),
        (None, ["mxnet"], "mpi4py"),
        (["horovod.tensorflow", "torch"], ["torch", "tensorflow"], "horovod.tensorflow"),
        (["horovod.keras"], ["torch", "tensorflow"], "horovod.tensorflow"),
        (["torch.distributed"], ["torch"], "torch"),
        (["mpi4py.MPI", "torch"], ["torch"], "mpi4py"),
    ],
)
def test_the_trial_uses_the_stack_that_the_job_would(imports, built_for, expected):
    facts = toolchain({"torch": "2.0", "mpi4py": "4.0"}, imports, frameworks=built_for)
    assert choose_stack(facts) == expected
