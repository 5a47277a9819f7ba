"""Giving every rank what rank 0 has."""

import horovod.mxnet as hvd


def broadcast(array, name):
    """Rank 0's `array`, as a sum to which the other ranks add zeros.

    Horovod's own broadcast logs the tensor's name after queueing it. On a busy host the operation can
    finish and free the name first, and the rank dies of a segmentation fault. Its allreduce logs before.
    """
    return hvd.allreduce(array if hvd.rank() == 0 else array.zeros_like(), name=name, op=hvd.Sum)
