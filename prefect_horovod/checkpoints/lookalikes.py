"""Files in the checkpoint folder that look like checkpoints, whether or not the pattern matches them."""

import re
from collections.abc import Iterable
from difflib import SequenceMatcher

from prefect_horovod.checkpoints.layout import entries_pattern
from prefect_horovod.model.checkpoints import STEP_FIELD, Checkpoints

_SAYS_SO = re.compile(r"ckpt|checkpoint|model|state|weights|snapshot|latest|last|best|\d", re.IGNORECASE)
_TEXT = re.compile(r"\.(?:txt|json|ya?ml|toml|cfg|ini|md|py|sh)$", re.IGNORECASE)
_RECORD_OR_DRAFT = re.compile(
    r"(?<![a-z])(?:logs?|tfevents|config|args|hparams|vocab|tokenizer|metrics|lock"
    r"|tmp|temp|partial|incomplete)(?![a-z])|\.(?:out|err|csv|jsonl|png|html|part)$",
    re.IGNORECASE,
)
_DRAFT_OR_MONITOR = re.compile(r"(?<![a-z])(?:wandb|mlruns|tmp|temp|__pycache__)(?![a-z])", re.IGNORECASE)
_NEAR = 0.7


def looks_like_a_checkpoint(path: str) -> bool:
    """In doubt it does: such a file is never written over. Logs, settings and drafts don't."""
    folder, _, name = path.rpartition("/")
    if _RECORD_OR_DRAFT.search(name) or _DRAFT_OR_MONITOR.search(folder):
        return False
    return not _TEXT.search(name) or bool(_SAYS_SO.search(path))


def unmatched(settings: Checkpoints, paths: Iterable[str]) -> list[str]:
    entries = re.compile(entries_pattern(settings))
    return [
        path for path in paths if looks_like_a_checkpoint(path) and not entries.fullmatch(path.split("/")[0])
    ]


def is_near_miss(settings: Checkpoints, path: str) -> bool:
    """Whether a part of the path is a numbered name that a typo would turn into the pattern."""
    wanted = re.sub(r"\d+", "", STEP_FIELD.sub("", settings.pattern.split("/")[0]))
    for depth, part in enumerate(path.split("/")):
        found = re.sub(r"\d+", "", part)
        # Names that differ in a number alone, as phase1-9.pt and phase2-9.pt, are meant to.
        if (
            found != part
            and (depth or found != wanted)
            and SequenceMatcher(None, found, wanted).ratio() >= _NEAR
        ):
            return True
    return False
