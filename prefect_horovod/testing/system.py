"""Running the system's tools, and the processes that keep namespaces alive."""

import contextlib
import os
import select
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence

from prefect_horovod.model.errors import HorovodError

PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
COMMAND_TIMEOUT = 60

_PACKAGES = {
    "ip": "iproute2",
    "nft": "nftables",
    "nsenter": "util-linux",
    "sshd": "openssh-server",
    "unshare": "util-linux",
}


class SandboxError(HorovodError):
    """The sandbox can't run here, or a command in it failed."""


def why_unavailable() -> str | None:
    if sys.platform != "linux":
        return "the sandbox needs Linux"
    if os.geteuid() != 0:
        return "the sandbox needs root, to make namespaces"
    missing = sorted({package for tool, package in _PACKAGES.items() if not shutil.which(tool, path=PATH)})
    if missing:
        return f"the sandbox needs these packages: {' '.join(missing)}"
    trial = """
        ip link add one type veth peer name two; ip link add three type bridge
        mount -t tmpfs none /mnt; mkdir /mnt/upper /mnt/work /mnt/root
        mount -t overlay -o lowerdir=/,upperdir=/mnt/upper,workdir=/mnt/work none /mnt/root
    """
    try:
        call(["unshare", "--net", "--mount", "--uts", "--ipc", "--pid", "--fork", "sh", "-ec", trial])
    except SandboxError as error:
        return f"the sandbox needs namespaces, veth, bridges and overlayfs: {str(error).splitlines()[-1]}"
    return None


def call(argv: Sequence[str], input: str = "") -> str:
    done = subprocess.run(
        argv, input=input, capture_output=True, text=True, env={"PATH": PATH}, timeout=COMMAND_TIMEOUT
    )
    if done.returncode:
        raise SandboxError(f"{shlex.join(argv)} failed:\n{done.stderr.strip()}")
    return done.stdout


def ip(*commands: str, inside: int | None = None) -> None:
    """Run `ip` commands in the machine's network, or in that of the process `inside`."""
    enter = ["nsenter", f"--target={inside}", "--net"] if inside else []
    call([*enter, "ip", "-batch", "-"], "\n".join(commands) + "\n")


class Holder:
    """A process that holds namespaces until it reads a byte, or the end, of its input.

    However we die, the kernel closes that pipe, the holder ends, and its namespaces go with it.
    It announces that it is ready by printing the id of a process inside them.
    """

    def __init__(self, argv: Sequence[str], input: str = "", keep_open: Sequence[int] = ()) -> None:
        self._process = subprocess.Popen(
            argv,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={"PATH": PATH},
            cwd="/",
            pass_fds=keep_open,
            start_new_session=True,  # Ctrl-C is for the owner, which may still have things to stop here.
        )
        assert self._process.stdin and self._process.stdout
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(input.encode())
            self._process.stdin.flush()
        poll = select.poll()
        poll.register(self._process.stdout)
        answer = self._process.stdout.readline() if poll.poll(COMMAND_TIMEOUT * 1000) else b"no answer"
        if not answer.strip().isdigit():
            said = (answer + self.release()).decode(errors="replace").strip()
            raise SandboxError(f"the sandbox didn't start: {said}")
        self.pid = int(answer)

    def release(self) -> bytes:
        """End it, and return what else it printed."""
        try:
            # A byte, because a fork of this process may be holding the pipe open.
            return self._process.communicate(b"\n", timeout=COMMAND_TIMEOUT)[0]
        except subprocess.TimeoutExpired:
            self._process.kill()
            raise SandboxError(f"process {self._process.pid} of the sandbox didn't end") from None
