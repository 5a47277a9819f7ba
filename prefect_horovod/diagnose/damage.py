"""What a failure's own words prove against a checkpoint's file, or against a host's hardware."""

import re
from collections.abc import Sequence
from typing import Literal

from prefect_horovod.diagnose.matching import sign_index
from prefect_horovod.diagnose.signs.gpu import BROKEN_GPU
from prefect_horovod.model.cause import Cause, Sign

LoadError = Literal["access", "damage", "decoding", "other"]

_PATH = re.compile(r"\S*/\S*|\S+\.py\b")
_ACCESS = re.compile(
    r"permission|no such file|not ?found|stale file|input/output error|\[errno (?!22\])|time(?:d )?out"
    r"|connection|too many open|memory|temporarily|busy",
    re.IGNORECASE,
)
_DAMAGE = re.compile(r"(?<!might be )(?:corrupt|damaged)|checksum|bad crc", re.IGNORECASE)
_DECODING = re.compile(
    r"EOFError|BadZipFile|DataLossError|JSONDecodeError|UnicodeDecodeError|struct\.error"
    r"|unexpected (?:EOF|end)"
    r"|UnpicklingError(?!: Weights only)|Unsupported operand|truncat|incomplete|PytorchStreamReader"
    r"|central directory|magic number|wrong (?:byte )?size|invalid (?:NDArray|parameter) file|\[Errno 22\]"
    r"|less bytes than|deserializing header|HeaderTooLarge|not an sstable|file signature not found"
    r"|Failed to (?:read all data|interpret file)|not a valid checkpoint",
    re.IGNORECASE,
)


def load_error(cause: Cause, signs: Sequence[Sign]) -> LoadError:
    """The file couldn't be reached; it is said to be damaged; some file didn't decode; or none of these."""
    if cause.category == "checkpoint" and _is_users(cause, signs):
        return "damage"
    # A traceback's own lines are indented, and are the script's text, not what happened.
    said = _PATH.sub(" ", "\n".join(line for line in [cause.summary, *cause.evidence] if line[:1] != " "))
    if _DAMAGE.search(said):
        return "damage"
    if _ACCESS.search(said.replace("file signature not found", "")):
        return "access"
    return "decoding" if _DECODING.search(said) else "other"


def shows_broken_gpu(cause: Cause, signs: Sequence[Sign]) -> bool:
    """Whether the cause proves a hardware fault. Most CUDA errors may come from a wrong package."""
    found = (sign_index().search(line, raised=True) for line in cause.evidence if line[:1] != " ")
    return cause.category == "gpu" and (
        _is_users(cause, signs) or any(e and e[0] is BROKEN_GPU for e in found)
    )


def _is_users(cause: Cause, signs: Sequence[Sign]) -> bool:
    return any((sign.category, sign.fix) == (cause.category, cause.fix) for sign in signs)
