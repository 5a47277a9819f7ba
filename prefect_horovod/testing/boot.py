"""A host's first process. Run as a script in new namespaces, with a `Plan` as one line of JSON on its input.

The host's root is an overlay on the machine's, so it sees the machine's programs, and changes none of them.
"""

import ctypes
import glob
import json
import os
import shutil
import signal
import socket
import sys
from typing import TypedDict


class File(TypedDict):
    """A file to write on a sandbox host as it boots."""

    path: str
    text: str
    mode: int
    owner: int


class Plan(TypedDict):
    """What a sandbox host is booted from."""

    hostname: str
    boot_id: str
    changes: str  # Where the overlays keep what this host changes.
    disk: str  # Where its /tmp and /var/tmp lie.
    layers: list[str]  # The machine's folders to show, besides its root.
    cover: list[str]  # Folders to replace with empty ones.
    shared: str | None
    # Only at the first boot:
    remove: list[str]
    open_up: list[str]  # Folders that any user must be able to pass through.
    files: list[File]


_BIND, _RECURSIVE, _DETACH = 0x1000, 0x4000, 2
_DEVICES = ("full", "null", "nvidia*", "random", "tty", "urandom", "zero")
_TEMPORARY = ("/tmp", "/var/tmp")
_libc = ctypes.CDLL(None, use_errno=True)


def _check(result: int, what: str) -> None:
    if result:
        raise OSError(ctypes.get_errno(), f"{what}: {os.strerror(ctypes.get_errno())}")


def _mount(source: str, target: str, kind: str = "", options: str = "", flags: int = 0) -> None:
    if not os.path.exists(target):
        os.makedirs(target)
    source_, target_, kind_, options_ = map(os.fsencode, (source, target, kind, options))
    _check(_libc.mount(source_, target_, kind_, ctypes.c_ulong(flags), options_), f"mount {target}")


def _bind(source: str, target: str) -> None:
    if not os.path.isdir(source) and not os.path.exists(target):
        open(target, "x").close()
    _mount(source, target, flags=_BIND | _RECURSIVE)


def _overlay(lower: str, changes: str, target: str) -> None:
    for part in ("upper", "work"):
        os.makedirs(f"{changes}/{part}", exist_ok=True)
    lower = "".join("\\" + letter if letter in "\\,:" else letter for letter in lower)
    _mount("overlay", target, "overlay", f"lowerdir={lower},upperdir={changes}/upper,workdir={changes}/work")


def _mount_devices(dev: str) -> None:
    _mount("dev", dev, "tmpfs", "mode=755")
    for pattern in _DEVICES:
        for device in glob.glob(f"/dev/{pattern}"):
            _bind(device, f"{dev}/{os.path.basename(device)}")
    _mount("shm", f"{dev}/shm", "tmpfs")
    _mount("devpts", f"{dev}/pts", "devpts", "newinstance,ptmxmode=666")
    os.symlink("pts/ptmx", f"{dev}/ptmx")
    os.symlink("/proc/self/fd", f"{dev}/fd")
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        os.symlink(f"fd/{number}", f"{dev}/{name}")


def _enter_own_root(plan: Plan) -> None:
    root = f"{plan['changes']}/root"
    _overlay("/", f"{plan['changes']}/0", root)
    # Sorted, a folder comes before those inside it.
    for number, folder in enumerate(sorted({*plan["layers"], *_TEMPORARY}), 1):
        if folder in _TEMPORARY:
            os.makedirs(plan["disk"] + folder, exist_ok=True)
            os.chmod(plan["disk"] + folder, 0o1777)
            _bind(plan["disk"] + folder, root + folder)
        else:
            _overlay(folder, f"{plan['changes']}/{number}", root + folder)
    _mount_devices(f"{root}/dev")
    _mount("run", f"{root}/run", "tmpfs", "mode=755")
    _mount("proc", f"{root}/proc", "proc")
    _mount("sysfs", f"{root}/sys", "sysfs")
    _bind("/sys/fs/cgroup", f"{root}/sys/fs/cgroup")
    for folder in plan["cover"]:
        _mount("empty", root + folder, "tmpfs", "mode=755")
    if plan["shared"]:
        _bind(plan["shared"], root + plan["shared"])
    os.chdir(root)
    _check(_libc.pivot_root(b".", b"."), "pivot_root")
    _check(_libc.umount2(b".", _DETACH), "umount the machine's root")
    os.chdir("/")


def _install(plan: Plan) -> None:
    for path in plan["remove"] + [file["path"] for file in plan["files"]]:
        if os.path.isdir(path) and not os.path.islink(path):
            shutil.rmtree(path)
        elif os.path.lexists(path):
            os.unlink(path)
    for folder in filter(os.path.isdir, plan["open_up"]):
        os.chmod(folder, os.stat(folder).st_mode | 0o011)
    for file in plan["files"]:
        folder = os.path.dirname(file["path"])
        if not os.path.isdir(folder):
            os.makedirs(folder)
            os.chown(folder, file["owner"], file["owner"])
        with open(file["path"], "x", encoding="utf-8") as stream:
            stream.write(file["text"])
        os.chmod(file["path"], file["mode"])
        os.chown(file["path"], file["owner"], file["owner"])


def main() -> None:
    plan: Plan = json.loads(sys.stdin.buffer.readline())
    outer_pid = os.readlink("/proc/self")
    os.umask(0o022)
    socket.sethostname(plan["hostname"])
    _enter_own_root(plan)
    _install(plan)
    os.mkdir("/run/sshd")
    with open("/run/boot_id", "x") as stream:
        print(plan["boot_id"], file=stream)
    _bind("/run/boot_id", "/proc/sys/kernel/random/boot_id")
    # From here on the kernel reaps orphans for us, so a program far smaller than Python can do the waiting.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    print(outer_pid, flush=True)
    os.execv("/usr/bin/head", ["head", "-c", "1"])


if __name__ == "__main__":
    try:
        main()
    except OSError as error:
        sys.exit(str(error))
