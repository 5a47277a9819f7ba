"""Which variables are secret: those that the user says are, and those whose names say so."""

import re
from typing import Iterable, List, Mapping

# Of a name in capitals. TOKENIZERS_PARALLELISM and MAX_TOKENS have none of these words.
_CERTAIN = re.compile(
    r"SECRET|PASSWORD|PASSWD|PASSPHRASE|(?:^|_)(?:AUTH_STRING|AUTHORIZATION|CREDENTIALS?)$"
    r"|(?:API|ACCESS|AUTH|PRIVATE|LICEN[CS]E|HF|HUB|WANDB)_?(?:KEYS?|TOKEN)(?![A-Z])"
)
_LIKELY = re.compile(r"(?:TOKEN|_KEYS?)(?![A-Z])|_(?:PASS|PWD|PAT|AUTH)$")
# A tokenizer's tokens and a dictionary's keys.
_OF_TRAINING = re.compile(
    r"(?:^|_)(?:(?:BOS|EOS|EOD|EOT|PAD|UNK|MASK|CLS|SEP|START|END|STOP|SPECIAL|IMAGE)_TOKEN"
    r"|(?:METRIC|MONITOR|LOSS|SORT|LABEL|TEXT|INPUT|OUTPUT|TARGET|JSON|CACHE|GROUP|PARTITION|PRIMARY)_KEY)"
)
# These say where a secret is, or how it is used.
_ABOUT_ONE = re.compile(r"_(?:DIR|FOLDER|PATH|FILE|NAME|TYPE|COUNT|LIMIT|SIZE|LENGTH|BUDGET|TTL)$")
_PATH = re.compile(r"(?:~|\.{1,2})?(?:/[a-z0-9_.-]+)+/?")
_WORDS = re.compile(r"[A-Za-z][a-z]*(?:[_/.-][a-z]+)*")
_SHORTEST_VALUE, _SHORTEST_WORD, _SHORTEST_KEY = 4, 8, 20


def looks_secret(name: str, value: str) -> bool:
    """Whether a variable is taken for a secret. Masking a switch or a common word would ruin a log."""
    name = name.upper()
    if len(value) < _SHORTEST_VALUE or value.lower() in ("true", "false", "none") or _ABOUT_ONE.search(name):
        return False
    if _CERTAIN.search(name):
        return not (name.endswith(("CREDENTIALS", "KEY")) and _PATH.fullmatch(value))
    if not _LIKELY.search(name) or _PATH.fullmatch(value):
        return False
    is_words = bool(_WORDS.fullmatch(value))
    if _OF_TRAINING.search(name):  # A database's PRIMARY_KEY may be a column, or the key to it all.
        return len(value) >= _SHORTEST_KEY and not is_words
    return len(value) >= _SHORTEST_WORD or not is_words


def may_be_plain(name: str, value: str) -> bool:
    """Whether the guess is weak enough to give way when the user writes the value in the open."""
    return not _CERTAIN.search(name.upper()) and bool(_WORDS.fullmatch(value))


def secret_values(env: Mapping[str, str], declared: Iterable[str], plain: Iterable[str] = ()) -> List[str]:
    """The values to mask. `declared` names variables that are secret, and `plain` those that are not."""
    secret, guessed = set(declared), set(env).difference(plain)
    return [
        value
        for name, value in env.items()
        if value and (name in secret or (name in guessed and looks_secret(name, value)))
    ]
