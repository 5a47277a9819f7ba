"""What an exception means when its message is no known sign: the place where it was raised may tell."""

import re
from collections.abc import Sequence

from prefect_horovod.diagnose.matches import Match
from prefect_horovod.diagnose.signs.endings import JOB_FAILED, PEER_GONE, RAISED
from prefect_horovod.diagnose.signs.gists import gist_of
from prefect_horovod.diagnose.signs.launch import TOO_FEW_GPUS
from prefect_horovod.diagnose.signs.network import NO_CONNECTION
from prefect_horovod.diagnose.signs.resources import NO_THREADS
from prefect_horovod.diagnose.signs.signature import Signature
from prefect_horovod.diagnose.signs.training import BAD_CHECKPOINT, DIVERGED
from prefect_horovod.diagnose.tracebacks import frames_in, in_library
from prefect_horovod.model.stacks import Frame

_LAUNCHER = re.compile(
    r"/horovod/run(?:ner)?/|/torch/distributed/(?:launch|run)\.py|/sagemaker_(?:training|containers)/"
    r"|/deepspeed/launcher/|/accelerate/commands/launch"
)
_COMMUNICATION = re.compile(r"Dist(?:Backend|Network|Store)Error|MPI\.Exception|/gloo/|NCCL [Ee]rror")
_BETWEEN_RANKS = re.compile(
    r"-packages/(?:horovod|mpi4py|sagemaker_(?:training|containers)|torch/(?:distributed|multiprocessing|nn/parallel))/"
)
_NO_CONNECTION = re.compile(
    r"connection (?:refused|timed out)|no route to host|network is unreachable|name or service not known",
    re.IGNORECASE,
)
_BROKE_OFF = re.compile(r"broken pipe|connection (?:was |likely )*(?:reset|closed)|RendezvousClosed", re.I)
_WEB_CLIENT = re.compile(r"/(?:urllib3?|http|requests|httpx|aiohttp|botocore|s3fs|huggingface_hub)/|/ssl\.py")
_NAN_CHECK = re.compile(r"(?:assert|raise)\b.*(?:is_?nan|is_?finite|is_?inf|\bnan\b)", re.IGNORECASE)
_LOSS_SCALE = re.compile(r"amp/scaler\.py|loss_scale")
_GPU_BY_RANK = re.compile(r"(?:gpu|device)\w*\[.*rank\b", re.IGNORECASE)
_FORKING = re.compile(r"\b(?:fork|fork_exec|forkpty)\(")
_MISTAKES = re.compile(
    r"(?:Key|Value|Type|Attribute|Index|Name|UnboundLocal|ZeroDivision|Assertion|Syntax|Indentation"
    r"|NotImplemented|FileNotFound|UnicodeDecode|Recursion)Error|StopIteration"
)

_LOADS = re.compile(
    r"_*(?:load|restore|resume)_(?:\w+_)?(?:parameters|params|states?|state_dict|checkpoint|ckpt|weights)\w*"
    r"|_?legacy_load|set_states|restore"
)
_LOADING_FILE = re.compile(r"torch/serialization\.py|mxnet/ndarray/utils\.py|safetensors/|keras\S*/saving/")
_LOADING_CALL = re.compile(
    r"\b(?:torch|nd|npx|ndarray)\.load\(|\.load_(?:parameters|states|state_dict|weights)\("
)
_UNPICKLING = re.compile(r"\b(?:pickle|np|numpy|json|joblib)\.loads?\(")
_CHECKPOINT = re.compile(r"checkpoint|ckpt|resume|\.(?:params|states|pth?|safetensors)\b", re.IGNORECASE)
_DAMAGED = re.compile(
    r"EOFError|UnpicklingError|BadZipFile|DataLossError|JSONDecodeError|unexpected EOF|truncated|corrupt"
    r"|Failed to (?:read all data|interpret file)|file signature not found|\[Errno 22\]|Invalid magic number"
)
_INPUT = re.compile(r"dataloader|dataset|multiprocessing|__getitem__|__next__", re.IGNORECASE)


def sign_of(traceback: Sequence[str], resumed: bool = False) -> Signature:
    """`traceback` ends with the exception. `resumed` says that the job was told to load a checkpoint."""
    frames, said, raising = frames_in(traceback), traceback[-1], " ".join(traceback[-4:-1])
    if _NO_CONNECTION.search(said) and in_communication(traceback):
        return NO_CONNECTION
    if all(map(in_library, frames)) and any(_LAUNCHER.search(frame.file) for frame in frames[:6]):
        return RAISED if _MISTAKES.match(said) else JOB_FAILED
    if _COMMUNICATION.search(said) or (_BROKE_OFF.search(said) and in_communication(traceback)):
        return PEER_GONE
    if "[Errno 11]" in said and _FORKING.search(raising):
        return NO_THREADS
    if said.startswith("IndexError") and _GPU_BY_RANK.search(raising):
        return TOO_FEW_GPUS
    if said.startswith("ZeroDivisionError") and _LOSS_SCALE.search(raising):
        return DIVERGED  # Each overflow halves the scale, until it is 0.
    if _NAN_CHECK.search(raising) and "loss" in raising.lower():
        return DIVERGED
    return BAD_CHECKPOINT if _failed_to_load(traceback, frames, resumed) else gist_of(said) or RAISED


def in_communication(traceback: Sequence[str]) -> bool:
    """Whether it was raised by a library that joins the ranks, or by the standard library under one."""
    installed = (
        frame for frame in frames_in(traceback) if "-packages/" in frame.file or not in_library(frame)
    )
    return (frame := next(installed, None)) is not None and bool(_BETWEEN_RANKS.search(frame.file))


def in_web_client(traceback: Sequence[str]) -> bool:
    """A connection that breaks there was to a server, not to another rank."""
    frames = frames_in(traceback)
    return any(_WEB_CLIENT.search(frame.file) for frame in frames) and not in_communication(traceback)


def is_plain_mistake(clue: Match) -> bool:
    """An error of Python code, which no fault of a host or a peer brings about."""
    return clue.sign is RAISED and bool(_MISTAKES.fullmatch(clue.exception_type))


def _failed_to_load(traceback: Sequence[str], frames: Sequence[Frame], resumed: bool) -> bool:
    text, said = "\n".join(traceback), traceback[-1]
    names_checkpoint = bool(_CHECKPOINT.search(text))
    if _INPUT.search(text) and not names_checkpoint:
        return False
    loading = bool(_LOADING_CALL.search(text)) or any(
        _LOADS.fullmatch(frame.function) or (_LOADING_FILE.search(frame.file) and "load" in frame.function)
        for frame in frames
    )
    if _DAMAGED.search(said):
        return loading or resumed or names_checkpoint or (not frames and "UnpicklingError" in said)
    if said.startswith(("NameError", "TypeError", "SyntaxError", "UnboundLocalError", "AttributeError")):
        return False
    if resumed:
        return loading or bool(_UNPICKLING.search(text)) or (names_checkpoint and "load" in text)
    in_loader = bool(frames) and (in_library(frames[0]) or bool(_LOADING_FILE.search(text)))
    return loading and names_checkpoint and in_loader
