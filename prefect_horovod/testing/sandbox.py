"""The sandbox: hosts with real sshd, each in namespaces of its own."""

import functools
import os
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pydantic import ValidationError

from prefect_horovod.model.base import first_problem
from prefect_horovod.model.errors import BadInput
from prefect_horovod.model.host import Host, SSHSettings
from prefect_horovod.testing.host import SandboxHost, StrPath
from prefect_horovod.testing.image import Account, Image, KeyPair
from prefect_horovod.testing.switch import Switch
from prefect_horovod.testing.system import PATH, SandboxError, why_unavailable

_MOST_HOSTS = 250


class Sandbox:
    """A cluster that exists inside a `with` block. The caller is its launcher, and reaches it by SSH.

    Hosts see the machine's programs and files, but what they change is their own. They have no keys for
    each other and no way out. If the caller is killed, they go too.

    Args:
        hosts: How many (named n1, n2, ...), or their names.
        shared: Whether there is a folder, `shared`, that the launcher and all hosts have in common.
        ssh_port: The port that every sshd listens on.
        user: The log-in user. One that isn't root exists only on the hosts.
        shell: That user's log-in shell.
        sshd_options: Lines for sshd_config, such as `{"MaxStartups": 2}`.
        interfaces: The network interface's name for each host that shouldn't have eth0.
        hide: Files and folders of the machine that hosts must not see.
        expose: Folders of the machine that hosts should see, though they lie in /tmp or on another disk.
    """

    hosts: list[SandboxHost]
    home: Path
    """A home folder for the launcher, whose `.ssh` has a key, a config and known_hosts for the hosts."""
    ssh: SSHSettings
    """Settings that point at those files."""
    launcher_address: str
    """The launcher's address, as hosts see it."""

    def __init__(
        self,
        hosts: int | Sequence[str] = 2,
        *,
        shared: bool = False,
        ssh_port: int = 22,
        user: str = "root",
        shell: str = "bash",
        sshd_options: Mapping[str, object] | None = None,
        interfaces: Mapping[str, str] | None = None,
        hide: Sequence[StrPath] = (),
        expose: Sequence[StrPath] = (),
    ) -> None:
        self.names = _checked_names(hosts, user, ssh_port)
        self._interfaces = _checked_interfaces(interfaces or {}, self.names)
        if not (shell_path := shutil.which(shell, path=PATH)):
            raise BadInput(f"there is no shell {shell!r} on this machine")
        for folder in expose:
            if not os.path.isdir(folder):
                raise BadInput(f"there is no folder {os.fspath(folder)} to expose")
        self._account = Account.named(user, shell_path)
        self._has_shared = shared
        self._ssh_port = ssh_port
        self._sshd_options = dict(sshd_options or {})
        self._hide = [Path(path).resolve() if os.path.isdir(path) else Path(path).absolute() for path in hide]
        self._expose = [Path(path).resolve() for path in expose]
        self._switch: Switch | None = None
        self.hosts = []

    @staticmethod
    @functools.cache
    def unavailable() -> str | None:
        """Why no sandbox can run here, or None if one can."""
        return why_unavailable()

    def __enter__(self) -> "Sandbox":
        if reason := self.unavailable():
            raise SandboxError(reason)
        if self._switch:
            raise SandboxError("this sandbox is already running")
        self._switch = Switch()
        try:
            self._start(self._switch)
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """End every process on the hosts, and remove the hosts, `home` and `shared`."""
        switch, self._switch = self._switch, None
        if switch:
            try:
                self._on_all(SandboxHost._halt)
            finally:
                switch.close()

    def __getitem__(self, name: str) -> SandboxHost:
        return {host.name: host for host in self.hosts}[name]

    @property
    def shared(self) -> Path:
        """A folder with the same path and content on the launcher and on every host."""
        if not (self._has_shared and self._switch):
            raise SandboxError("there is a shared folder only inside `with Sandbox(..., shared=True)`")
        return self._switch.folder / "shared"

    def write(self, path: StrPath, text: str | bytes, mode: int = 0o755) -> None:
        """Make or replace a file on every host. A relative path starts at the log-in user's home."""
        if self._is_shared(path):
            self.hosts[0]._put(path, text, mode)
        else:
            self._on_all(lambda host: host.write(path, text, mode))

    def copy(self, local: StrPath, path: StrPath) -> None:
        """Copy one of the launcher's files or folders to `path` on every host."""
        if self._is_shared(path):
            self.hosts[0].copy(local, path)
        else:
            self._on_all(lambda host: host.copy(local, path))

    def trust_each_other(self) -> None:
        """Let hosts log in to each other, as plain mpirun and horovodrun need."""
        self.write(".ssh/id_ed25519", self._key.private, 0o600)
        self.write(".ssh/known_hosts", self._known_hosts(), 0o600)
        self.write(".ssh/config", f"Port {self._ssh_port}\n", 0o600)

    def _start(self, switch: Switch) -> None:
        self.launcher_address = switch.launcher_address
        self._key = KeyPair.generate()
        (switch.folder / "disks").mkdir(mode=0o700)
        if self._has_shared:
            self.shared.mkdir()
            self.shared.chmod(0o777)
        image = Image(
            account=self._account,
            addresses={name: str(switch.subnet[number]) for number, name in enumerate(self.names, 1)},
            authorized_key=self._key.public,
            ssh_port=self._ssh_port,
            sshd_options=self._sshd_options,
            folder=switch.folder,
            shared=self.shared if self._has_shared else None,
            hide=self._hide,
            expose=self._expose,
        )
        self.hosts = [
            SandboxHost(name, self._interfaces.get(name, "eth0"), image, switch) for name in self.names
        ]
        self._make_home(switch.folder / "home")
        self._on_all(SandboxHost.power_on)

    def _make_home(self, home: Path) -> None:
        home.mkdir(mode=0o700)
        (home / ".ssh").mkdir(mode=0o700)
        key, known_hosts, config = (home / ".ssh" / name for name in ("id_ed25519", "known_hosts", "config"))
        key.touch(mode=0o600)
        key.write_text(self._key.private)
        known_hosts.write_text(self._known_hosts())
        config.write_text(
            "".join(f"Host {host.name}\n    HostName {host.address}\n" for host in self.hosts)
            + f"Host *\n    User {self._account.name}\n    Port {self._ssh_port}\n"
            + f"    IdentityFile {key}\n    UserKnownHostsFile {known_hosts}\n"
        )
        self.home = home
        self.ssh = SSHSettings(config_file=str(config), known_hosts=str(known_hosts), key_file=str(key))

    def _known_hosts(self) -> str:
        form = "{}" if self._ssh_port == 22 else f"[{{}}]:{self._ssh_port}"
        return "".join(
            f"{form.format(host.name)},{form.format(host.address)} {host.host_key}\n" for host in self.hosts
        )

    def _is_shared(self, path: StrPath) -> bool:
        return self._has_shared and Path(path).is_relative_to(self.shared)

    def _on_all(self, act: Callable[[SandboxHost], None]) -> None:
        with ThreadPoolExecutor(16) as pool:
            outcomes = [pool.submit(act, host) for host in self.hosts]
        for outcome in outcomes:
            outcome.result()


def _checked_names(hosts: int | Sequence[str], user: str, port: int) -> list[str]:
    if isinstance(hosts, str):
        raise BadInput(f"give a number of hosts or a list of names, not the text {hosts!r}")
    count = hosts if isinstance(hosts, int) else len(hosts)
    if not 1 <= count <= _MOST_HOSTS:
        raise BadInput(f"a sandbox has 1 to {_MOST_HOSTS} hosts, not {count}")
    names = [f"n{number}" for number in range(1, count + 1)] if isinstance(hosts, int) else list(hosts)
    for name in names:
        try:
            Host(name=name, user=user, port=port)
        except ValidationError as error:
            raise BadInput(first_problem(error)) from None
        if names.count(name) > 1:
            raise BadInput(f"two hosts are named {name!r}")
        if name == "localhost" or len(name) > 64:
            raise BadInput(
                f"a host can't be named {name!r}: a name has up to 64 letters, and isn't localhost"
            )
    return names


def _checked_interfaces(interfaces: Mapping[str, str], names: list[str]) -> dict[str, str]:
    for name, interface in interfaces.items():
        if name not in names:
            raise BadInput(f"interfaces: there is no host {name!r}")
        if not re.fullmatch(r"[a-zA-Z][\w.-]{0,14}", interface, re.ASCII) or interface == "lo":
            raise BadInput(f"interfaces: {interface!r} can't be an interface's name")
    return dict(interfaces)
