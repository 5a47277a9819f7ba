"""The BERT example under plain mpirun, with no part of this package."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples/bert"
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-np", "2"]
SCHEDULE = ["--num_steps", 40, "--accumulate", 2, "--total_batch_size", 16]


@pytest.fixture(scope="module")
def pretrain(training_python):
    def run(*arguments, status=0):
        command = [*MPIRUN, training_python, EXAMPLE / "pretrain.py", *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    return run


@pytest.fixture(scope="module")
def first_run(pretrain, tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")
    return folder, pretrain(*SCHEDULE, "--log_interval", 2, "--ckpt_dir", folder, "--ckpt_interval", 30)


def losses(log):
    found = re.findall(r"^\[(?:step )?([\w-]+)\] mlm_loss=(\S+) nsp_loss=\S+", log, re.MULTILINE)
    return {step: float(loss) for step, loss in found}


def test_the_loss_falls_on_training_and_held_out_text(first_run):
    _, log = first_run
    loss = losses(log)
    assert loss["2"] > 6.5
    assert loss["40"] < 6.1
    assert loss["held-out"] < 6.1
    assert "Horovod has been shut down" not in log


def test_checkpoints_have_gluonnlps_names_and_the_weights_come_last(first_run):
    folder, _ = first_run
    endings = ["params", "states.00", "states.01"]
    expected = [f"{step:07d}.{ending}" for step in (30, 40) for ending in endings]
    assert sorted(path.name for path in folder.iterdir()) == [*expected, "vocab.txt"]
    weights, *states = ((folder / f"0000030.{ending}").stat().st_mtime_ns for ending in endings)
    assert weights >= max(states)


def test_a_resumed_job_has_the_losses_of_one_that_never_stopped(pretrain, first_run, tmp_path):
    folder, log = first_run
    for path in folder.glob("0000030.*"):
        shutil.copy(path, tmp_path)
    resumed = losses(pretrain(*SCHEDULE, "--log_interval", 2, "--ckpt_dir", tmp_path, "--start_step", 30))
    steps = ["32", "34", "36", "38", "40", "held-out"]
    assert resumed == pytest.approx({step: losses(log)[step] for step in steps}, abs=0.0011)


def test_every_rank_gets_the_values_of_rank_0(training_python):
    script = (
        "import horovod.mxnet as hvd, mxnet as mx; from broadcast import broadcast; hvd.init();"
        "own = mx.nd.array([float('nan'), 7] if hvd.rank() else [0.25, -3]);"
        "print(broadcast(own, 'own').asnumpy().tolist()); mx.nd.waitall()"
    )
    command = [*MPIRUN, training_python, "-c", script]
    done = subprocess.run(command, cwd=EXAMPLE, capture_output=True, text=True, timeout=120)
    assert done.stdout.count("[0.25, -3.0]") == 2, done.stdout + done.stderr


def test_a_truncated_checkpoint_raises_mxnets_error(pretrain, first_run, tmp_path):
    shutil.copytree(first_run[0], tmp_path, dirs_exist_ok=True)
    weights = tmp_path / "0000030.params"
    weights.write_bytes(weights.read_bytes()[:5000])
    log = pretrain(*SCHEDULE, "--ckpt_dir", tmp_path, "--start_step", 30, status=1)
    assert re.search("MXNetError.*Invalid NDArray file format", log, re.DOTALL)
    assert not losses(log)


def test_a_second_phase_starts_from_the_weights_and_saves_by_time(pretrain, first_run, tmp_path):
    folder, _ = first_run
    start = ["--init_params", folder / "0000040.params", "--vocab", folder / "vocab.txt"]
    phase = ["--max_seq_length", 64, "--num_steps", 3, "--lr", 1e-4, "--log_interval", 1]
    log = pretrain(*start, *phase, "--ckpt_dir", tmp_path, "--ckpt_seconds", 0)
    assert losses(log)["1"] < 6.2
    assert sorted(path.stem for path in tmp_path.glob("*.params")) == ["0000001", "0000002", "0000003"]


def test_eval_only_gives_the_checkpoints_held_out_loss_on_any_number_of_ranks(training_python, first_run):
    folder, log = first_run
    command = [training_python, EXAMPLE / "pretrain.py", "--eval_only", "--ckpt_dir", folder]
    alone = subprocess.run([*command, "--start_step", "40"], capture_output=True, text=True, timeout=120)
    assert losses(alone.stdout) == pytest.approx({"held-out": losses(log)["held-out"]}, abs=0.0011)


@pytest.fixture(scope="module")
def data(training_python, tmp_path_factory):
    probe = [training_python, Path(__file__).with_name("bert_data_probe.py"), tmp_path_factory.mktemp("text")]
    return json.loads(subprocess.run(probe, cwd=EXAMPLE, stdout=subprocess.PIPE, check=True).stdout)


def test_ranks_and_the_held_out_set_divide_the_documents(data):
    parts = [*data["shards"], data["held_out"]]
    assert sorted(number for part in parts for number in part) == list(range(100))
    assert sorted(map(len, data["shards"])) == [31, 32, 32]


def test_examples_are_masked_pairs_with_true_labels(data):
    examples = data["examples"]
    for example in examples:
        assert re.fullmatch(r"\[CLS\]( \w+)+ \[SEP\]( \w+)+ \[SEP\]", example["text"])
        first, second = (re.findall(r"doc\d+", part) for part in example["text"].split("[SEP]")[:2])
        assert example["is_random_next"] == (first[0] != second[0])
    shown = [token for example in examples for token in example["shown"]]
    assert 0.75 < shown.count("[MASK]") / len(shown) < 0.85
    assert 0.4 < sum(example["is_random_next"] for example in examples) / len(examples) < 0.6


def test_vocabularies_load_as_text_or_json_and_bad_ones_are_named(data):
    assert data["vocabularies"] == {
        "text": "same",
        "json": "same",
        "no_mask": "no_mask is not a BERT vocabulary: it lacks [MASK]",
        "twice": "twice has the token 'doc1' 2 times",
    }
