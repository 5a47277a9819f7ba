"""One host of a sandbox: commands and files on it, and the faults that it can suffer."""

import contextlib
import io
import json
import os
import shlex
import signal
import subprocess
import sys
import tarfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from ipaddress import IPv4Address
from pathlib import Path, PurePosixPath
from typing import Any, Literal

from prefect_horovod.model.errors import BadInput
from prefect_horovod.testing import boot
from prefect_horovod.testing.firewall import Ports, blocking_rule
from prefect_horovod.testing.image import HOST_KEY, Image, KeyPair
from prefect_horovod.testing.switch import Switch
from prefect_horovod.testing.system import COMMAND_TIMEOUT, PATH, Holder, SandboxError, ip
from prefect_horovod.testing.waiting import wait_until

Command = str | Sequence[str | os.PathLike[str]]
StrPath = str | os.PathLike[str]

_SSHD = ("sshd", "sshd-auth", "sshd-session")
# All namespaces share one table of neighbours, of 1,024 entries by default. Permanent ones don't count.
_MOST_HOSTS_WITH_ARP = 16
# Arguments: the path, its mode, its owner. A rename replaces a link, not the file that it points to.
_WRITE = """
    [ -d "${1%/*}/" ] || install -d -o "$3" -g "$3" "${1%/*}"
    cat >"$1.new"; chmod "$2" "$1.new"; chown "$3:$3" "$1.new"; mv -fT "$1.new" "$1"
"""


@dataclass(frozen=True)
class Process:
    """`pid` is as the host sees it. `state` is the letter that `ps` shows, such as S, R or T (stopped)."""

    pid: int
    argv: tuple[str, ...]
    state: str


class SandboxHost:
    """Made by a `Sandbox`. Nothing here goes through SSH, so it works whatever the network suffers."""

    def __init__(self, name: str, interface: str, image: Image, switch: Switch) -> None:
        self.name = name
        self.address = image.addresses[name]
        self.interface = interface
        self._image = image
        self._switch = switch
        self._port = f"port{self.address.rsplit('.', 1)[1]}"
        self._key = KeyPair.generate()
        self._init: Holder | None = None
        self._has_booted = False
        self._started: list[subprocess.Popen[Any]] = []

    def __repr__(self) -> str:
        return f"<SandboxHost {self.name} at {self.address}>"

    @property
    def host_key(self) -> str:
        """The public key that its sshd shows, in the form of a line of `known_hosts`."""
        return self._key.public

    def start(
        self, command: Command, *, root: bool = False, env: Mapping[str, str] | None = None, **popen: Any
    ) -> "subprocess.Popen[Any]":
        """Start a shell line or an argument list, as the log-in user in its home. `popen` goes to `Popen`."""
        user = self._image.account
        uid = 0 if root else user.uid
        enter = ["nsenter", f"--target={self._pid}", "--mount", "--uts", "--ipc", "--net", "--pid"]
        enter += [f"--setuid={uid}", f"--setgid={uid}", "env", f"--chdir={user.home}"]
        process = subprocess.Popen(
            [*enter, *(["sh", "-c", command] if isinstance(command, str) else command)],
            env={"PATH": PATH, "HOME": user.home, "USER": "root" if root else user.name, **(env or {})},
            **{"stdin": subprocess.DEVNULL, "start_new_session": True, **popen},
        )
        self._started = [*(other for other in self._started if other.poll() is None), process]
        return process

    def run(
        self,
        command: Command,
        *,
        check: bool = True,
        timeout: float = COMMAND_TIMEOUT,
        input: str | bytes = "",
        root: bool = False,
        env: Mapping[str, str] | None = None,
    ) -> "subprocess.CompletedProcess[str]":
        """Run a command to its end. Raises `SandboxError` if it fails, and `TimeoutExpired` if it is late."""
        pipe = subprocess.PIPE
        with self.start(command, root=root, env=env, stdin=pipe, stdout=pipe, stderr=pipe) as process:
            try:
                output = process.communicate(os.fsencode(input), timeout)
            except BaseException:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                raise
        stdout, stderr = (stream.decode(errors="surrogateescape") for stream in output)
        if check and process.returncode:
            line = command if isinstance(command, str) else shlex.join(map(str, command))
            said = (stderr or stdout).strip()[-4000:]
            raise SandboxError(f"{self.name}: exit status {process.returncode} from {line}\n{said}")
        return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)

    def read(self, path: StrPath) -> str:
        return self.run(["cat", "--", path], root=True).stdout

    def write(self, path: StrPath, text: str | bytes, mode: int = 0o755) -> None:
        """Make or replace a file, for this host alone, even in the shared folder. The log-in user owns it."""
        target = self._absolute(path)
        if self._image.shared and target.is_relative_to(self._image.shared):
            own_copy = f"/run/own{target}"
            self._put(own_copy, text, mode)
            cover = 'mkdir -p "${2%/*}"; [ -e "$2" ] || touch "$2"; mount --bind "$1" "$2"'
            self.run(["sh", "-ec", cover, "cover", own_copy, target], root=True)
        else:
            self._put(target, text, mode)

    def copy(self, local: StrPath, path: StrPath) -> None:
        """Copy one of the launcher's files or folders to `path`."""
        target, uid = self._absolute(path), self._image.account.uid

        def owned(entry: tarfile.TarInfo) -> tarfile.TarInfo:
            entry.uid = entry.gid = uid
            return entry

        if not os.path.exists(local):
            raise BadInput(f"there is no {os.fspath(local)} to copy")
        archive = io.BytesIO()
        with tarfile.open(fileobj=archive, mode="w") as tar:
            tar.add(os.path.realpath(local), target.name, filter=owned)
        unpack = '[ -d "$1" ] || install -d -o "$2" -g "$2" "$1"; tar -x --numeric-owner -C "$1"'
        self.run(["sh", "-ec", unpack, "copy", target.parent, str(uid)], input=archive.getvalue(), root=True)

    def processes(self) -> list[Process]:
        """What runs here, leaving out init, sshd and zombies. So an idle or switched-off host has none."""
        return [process for name, process in self._all_processes() if name not in _SSHD] if self._init else []

    def power_on(self) -> None:
        """Boot, with the same address, host key and files. Other faults and settings are gone."""
        if self._init:
            return
        namespaces = ["--mount", "--uts", "--ipc", "--net", "--pid", "--fork", "--kill-child"]
        enter = ["nsenter", f"--target={self._switch.pid}", "--mount", "unshare", *namespaces]
        plan = self._image.plan(self.name, self._key, first_boot=not self._has_booted)
        self._init = Holder([*enter, sys.executable, "-I", "-S", boot.__file__], json.dumps(plan) + "\n")
        self._has_booted = True
        self._connect()
        self.start_sshd()

    def power_off(self) -> None:
        """Everything on the host ends at once, and no peer is told."""
        if self._init:
            self._switch.configure(f"link delete {self._port}")
            self._halt()

    def pull_cable(self) -> None:
        self._switch.configure(f"link set {self._port} down")

    def plug_cable(self) -> None:
        self._switch.configure(f"link set {self._port} up")

    def firewall(
        self,
        ports: Ports | None = None,
        *,
        allow: Ports | None = None,
        against: "Literal['all', 'peers', 'launcher'] | Sequence[SandboxHost]" = "all",
        outbound: bool = False,
        reject: bool = False,
        established: bool = False,
    ) -> None:
        """Drop new TCP connections to `ports` (unset: all), except those to `allow`. Rules add up.

        `outbound` blocks the connections that this host opens instead. `reject` refuses them at once.
        `established` also drops the packets of connections that are already open.
        """
        peers = [address for address in self._image.addresses.values() if address != self.address]
        launcher = [self._switch.launcher_address]
        groups = {"all": peers + launcher, "peers": peers, "launcher": launcher}
        addresses = groups.get(against) if isinstance(against, str) else [host.address for host in against]
        if not addresses:
            raise BadInput(f"against={against!r} names nobody: give 'all', 'peers', 'launcher' or some hosts")
        rule = blocking_rule(
            addresses, ports, allow, outbound=outbound, reject=reject, established=established
        )
        self.run(["nft", "-f", "-"], input=rule, root=True)

    def open_firewall(self) -> None:
        self.run(["nft", "flush", "ruleset"], root=True)

    def add_docker_bridge(self) -> None:
        """Add a docker0 as Docker makes it: with the same address on every host, and leading nowhere."""
        ip("link add docker0 up type bridge", "address add 172.17.0.1/16 dev docker0", inside=self._pid)

    def limit_folder(self, path: StrPath, size: int | str) -> None:
        """Put an empty disk of `size` (bytes, or such as "64m") at `path`."""
        mount = 'mkdir -p "$1"; mount -t tmpfs -o "size=$2" limited "$1"'
        self.run(["sh", "-ec", mount, "limit", self._absolute(path), str(size)], root=True)

    def set_hostname(self, name: str) -> None:
        """Change what the host calls itself. Others still reach it by its old name."""
        self.run(["hostname", "--", name], root=True)

    def change_host_key(self) -> None:
        """Give sshd a new key, which the sandbox's `known_hosts` doesn't have."""
        self._key = KeyPair.generate()
        self._put(HOST_KEY, self._key.private, 0o600, owner=0)
        self._put(f"{HOST_KEY}.pub", self._key.public + "\n", 0o644, owner=0)
        self.stop_sshd()
        self.start_sshd()

    def start_sshd(self) -> None:
        self.run('sshd -t && exec "$(command -v sshd)" -E /var/log/sshd.log', root=True)
        wait_until(self._listener, COMMAND_TIMEOUT, f"sshd to listen on {self.name}")

    def stop_sshd(self) -> None:
        """Refuse new SSH connections. Those that are open go on."""
        if pid := self._listener():
            self._kill([pid], "TERM")
            self._wait_for_end([pid])

    def drop_ssh_connections(self) -> None:
        """Kill sshd's process for each connection. New connections are accepted."""
        listener = self._listener()
        pids = [found.pid for name, found in self._all_processes() if name in _SSHD and found.pid != listener]
        self._kill(pids, "KILL")
        self._wait_for_end(pids)

    @property
    def _pid(self) -> int:
        if not self._init:
            raise SandboxError(f"{self.name} is switched off")
        return self._init.pid

    def _connect(self) -> None:
        peer = f"name {self.interface} address {_mac(self.address)} netns {self._pid}"
        self._switch.configure(f"link add {self._port} up master switch type veth peer {peer}")
        addresses = self._image.addresses.values()
        neighbours = addresses if len(addresses) > _MOST_HOSTS_WITH_ARP else ()
        ip(
            "link set lo up",
            f"link set dev {self.interface} addrgenmode none",
            f"address add {self.address}/24 broadcast + dev {self.interface}",
            f"link set dev {self.interface} up",
            *(f"neighbour add {other} lladdr {_mac(other)} dev {self.interface}" for other in neighbours),
            inside=self._pid,
        )

    def _halt(self) -> None:
        init, self._init = self._init, None
        if init:
            # nsenter stops when its command does, and the host can't end until nsenter has reaped that.
            for process in self._started:
                process.send_signal(signal.SIGCONT)
            init.release()
            for process in self._started:
                process.wait(COMMAND_TIMEOUT)

    def _absolute(self, path: StrPath) -> PurePosixPath:
        return PurePosixPath(self._image.account.home, os.fspath(path).removeprefix("~/"))

    def _put(self, path: StrPath, text: str | bytes, mode: int, owner: int | None = None) -> None:
        uid = self._image.account.uid if owner is None else owner
        self.run(["sh", "-ec", _WRITE, "write", path, f"{mode:o}", str(uid)], input=text, root=True)

    def _listener(self) -> int | None:
        with contextlib.suppress(FileNotFoundError, ValueError):
            return int(Path(f"/proc/{self._pid}/root/run/sshd.pid").read_text())
        return None

    def _kill(self, pids: list[int], name: str) -> None:
        self.run(f"kill -{name} {' '.join(map(str, pids))}", check=False, root=True)

    def _wait_for_end(self, pids: list[int]) -> None:
        wait_until(
            lambda: all(found.pid not in pids for _, found in self._all_processes()), what="sshd to end"
        )

    def _all_processes(self) -> Iterator[tuple[str, Process]]:
        for entry in Path(f"/proc/{self._pid}/root/proc").iterdir():
            if entry.name.isdigit() and entry.name != "1":
                with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                    name, rest = os.fsdecode((entry / "stat").read_bytes()).split("(", 1)[1].rsplit(") ", 1)
                    argv = os.fsdecode((entry / "cmdline").read_bytes()).removesuffix("\0").split("\0")
                    if rest[0] not in "ZX":
                        yield name, Process(int(entry.name), tuple(argv), rest[0])


def _mac(address: str) -> str:
    """The same after a reboot, so that peers needn't learn it again."""
    return "02:00:" + IPv4Address(address).packed.hex(":")
