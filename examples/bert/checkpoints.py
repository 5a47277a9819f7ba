"""Checkpoints with the names that GluonNLP gives them. Each file appears whole, and the weights last."""

import hashlib
import os
import socket
import uuid
from pathlib import Path

import horovod.mxnet as hvd
import mxnet as mx
from broadcast import broadcast
from options import BadInput


class Checkpoints:
    def __init__(self, folder, bert, trainer, vocab, context):
        self._folder = Path(folder)
        self._bert = bert
        self._trainer = trainer
        self._vocab = vocab
        self._context = context
        host = list(hashlib.sha256(socket.gethostname().encode()).digest())
        self._on_first_host = broadcast(mx.nd.array(host), "host").asnumpy().tolist() == host
        if self._on_first_host:
            try:
                self._folder.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise BadInput(f"can't make --ckpt_dir {folder}: {error.strerror}") from None

    def save(self, step):
        """Every rank must call this."""
        if self._on_first_host:
            _write_atomically(self._states(step, hvd.local_rank()), self._trainer.save_states)
        hvd.allreduce(mx.nd.zeros(1), name="states_saved").wait_to_read()
        if hvd.rank() == 0:
            tokens = "".join(f"{token}\n" for token in self._vocab.idx_to_token)
            _write_atomically(self._folder / "vocab.txt", lambda path: Path(path).write_text(tokens, "utf-8"))
            _write_atomically(self._params(step), self._bert.save_parameters)

    def load(self, step):
        # Every rank's state is the same, so a host with more ranks than the first can use any.
        states = self._states(step, hvd.local_rank())
        states = states if states.exists() else self._states(step, 0)
        for path in (self._params(step), states):
            if not path.exists():
                raise BadInput(f"can't go on from step {step}: there is no checkpoint file {path}")
        load_weights(self._bert, self._params(step), self._context)
        self._trainer.load_states(str(states))

    def _params(self, step):
        return self._folder / f"{step:07d}.params"

    def _states(self, step, local_rank):
        return self._folder / f"{step:07d}.states.{local_rank:02d}"


def load_weights(bert, path, context):
    try:
        bert.load_parameters(str(path), ctx=context)
    except AssertionError as error:  # How Gluon says that a name or a shape differs. Damage is an MXNetError.
        reason = " ".join(str(error).split())[:200]
        raise BadInput(f"{path} is from another --model or vocabulary: {reason}") from None


def _write_atomically(path, write):
    partial = path.with_name(f".partial-{uuid.uuid4().hex}")
    try:
        write(str(partial))
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
