"""Horovod's BERT, through four faults."""

import sys
from pathlib import Path

import pytest
from support.rig import blame

from prefect_horovod import Checkpoints, Checks, Job, Progress

pytestmark = pytest.mark.mpi_only

ROOT = Path(__file__).parents[2]
STEPS = 200


async def test_bert_finishes_unattended_and_its_loss_goes_on(rig, training_python):
    three = rig(3, hide=[ROOT / "prefect_horovod", sys.prefix])  # So the hosts have no copy of this package.
    saved = three.shared / "saved"
    three.box.copy(ROOT / "examples/bert", "bert")
    three.box.copy(ROOT / "benchmarks/jobs/faulty.py", "faulty.py")
    options = f"--num_steps {STEPS} --ckpt_dir {saved} --ckpt_interval 20 --log_interval 5"
    job = Job(
        [training_python, "faulty.py", "bert/pretrain.py", *options.split()],
        progress=Progress(pattern=r"\[step (?P<step>\d+)\] mlm_loss=(?P<loss>\S+)"),
        checkpoints=Checkpoints.gluonnlp(str(saved)),
        hang_timeout=8,
        host_timeout=2,
    )

    async def saves(step):
        await three.until((saved / f"{step:07d}.params").exists, f"the checkpoint of step {step}")

    await three.start(job, step=0, spares="n3", checks=Checks())
    await saves(20)
    three.box["n1"].run("kill -KILL $(cat /tmp/rank-0)")
    await saves(60)
    three.box["n2"].run("printf stuck >/tmp/fault; kill -USR1 $(cat /tmp/rank-1)")
    await saves(100)
    three.box["n1"].power_off()
    # By too little for its size to give it away.
    newest = max(saved.glob("*.params"))
    newest.write_bytes(newest.read_bytes()[:-5000])
    result = await three.task

    *failed, last = result.attempts
    assert [blame(each.cause) for each in failed[:3]] == [
        ("crash", [0], ["n1"]),
        ("hang", [1], ["n2"]),
        ("host_lost", [0], ["n1"]),
    ]
    assert [(each.cause.category, each.resumed_from) for each in failed[3:]] == [
        ("checkpoint", int(newest.stem))
    ]
    assert (last.hosts, last.resumed_from, last.last_step) == (["n3", "n2"], int(newest.stem) - 20, STEPS)
    step, loss = last.losses[0]
    assert abs(dict(failed[2].losses)[step] - loss) < 0.01
    assert last.losses[-1][1] < failed[0].losses[0][1] - 1
    three.assert_clean()
