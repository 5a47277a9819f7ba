"""What an exception is about, when no tool is known to word it so. Too loose for any other line."""

import re

from prefect_horovod.diagnose.signs.gpu import BROKEN_GPU, GPU_MEMORY
from prefect_horovod.diagnose.signs.launch import TOO_FEW_GPUS
from prefect_horovod.diagnose.signs.resources import HOST_MEMORY
from prefect_horovod.diagnose.signs.signature import Signature
from prefect_horovod.diagnose.signs.toolchain import MISSING_PACKAGE
from prefect_horovod.diagnose.signs.training import BAD_CHECKPOINT, DIVERGED, STALLED

_NO_MEMORY = r"out of memory|\boom\b|(?:not enough|insufficient) (?:\w+ )?memory|to allocate (?:\w+ )?memory"
_GPU = r"\b(?:gpu|cuda|vram|hbm|device|cudnn|cublas)"

# The first row whose expressions are all found, in lower case, wins.
_GISTS = (
    (GPU_MEMORY, _NO_MEMORY, _GPU),
    (HOST_MEMORY, _NO_MEMORY, r"\b(?:host|cpu|ram|system|pinned)\b"),
    (BROKEN_GPU, r"\b(?:ecc|xid|nvlink) (?:error|fault|failure)"),
    (
        DIVERGED,
        r"(?<![\w'\"/])(?:nans?|non-?finite|not finite|not a number|diverged)(?![\w'\"/])",
        r"^(?!.*(?:input|convert|column|label|dataset|target|argument|\bmust\b))",
    ),
    (
        BAD_CHECKPOINT,
        r"(?<![\w/])(?:checkpoint|ckpt|state_dict)(?![\w/])",
        r"corrupt|truncat|incomplete|incompatible|checksum|mismatch|does(?: not|n't) match",
    ),
    (TOO_FEW_GPUS, r"\bgpus\b", r"\bonly (?:has |have )?\d|not enough|more than|exceeds"),
    (
        MISSING_PACKAGE,
        r"(?:is|are|be) not installed|isn't installed|please (?:re)?install|pip install|version mismatch"
        r"|(?:compiled|built) (?:with|against|for) (?:a )?different",
    ),
    (STALLED, r"timed out|timeout", r"barrier|all_?reduce|all_?gather|collective|broadcast"),
)


def gist_of(exception: str) -> Signature | None:
    said = exception[:1000].lower()
    return next((sign for sign, *parts in _GISTS if all(re.search(part, said) for part in parts)), None)
