"""What is on a new host: its accounts, its sshd's settings, and which of the machine's folders it sees."""

import os
import pwd
import sys
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from prefect_horovod.ssh.keys import generate_key
from prefect_horovod.testing.boot import File, Plan
from prefect_horovod.testing.switch import FOLDERS

HOST_KEY = "/etc/ssh/ssh_host_ed25519_key"
_PRIVATE = ("/dev", "/proc", "/run", "/sys", "/tmp", "/var/tmp")
_START_UP_FILES = (".bash_login", ".bash_profile", ".bashrc", ".cshrc", ".profile", ".tcshrc", ".zshenv")


@dataclass(frozen=True)
class KeyPair:
    """An SSH key, as text."""

    private: str
    public: str

    @classmethod
    def generate(cls) -> "KeyPair":
        return cls(*generate_key())


@dataclass(frozen=True)
class Account:
    """A user of the sandbox hosts."""

    name: str
    uid: int
    home: str
    shell: str

    @classmethod
    def named(cls, name: str, shell: str) -> "Account":
        if name == "root":
            return cls(name, 0, pwd.getpwuid(0).pw_dir, shell)
        taken = {entry.pw_uid for entry in pwd.getpwall()}
        return cls(name, next(uid for uid in range(2000, 60000) if uid not in taken), f"/home/{name}", shell)


@dataclass(frozen=True)
class Image:
    """The same for every host of a sandbox."""

    account: Account
    addresses: Mapping[str, str]
    authorized_key: str
    ssh_port: int
    sshd_options: Mapping[str, object]
    folder: Path
    shared: Path | None
    hide: Sequence[Path]
    expose: Sequence[Path]

    def plan(self, name: str, host_key: KeyPair, first_boot: bool) -> Plan:
        home = self.account.home
        visible = [path.resolve() for path in (Path.home(), Path.cwd(), Path(sys.prefix), *self.expose)]
        remove = [f"{home}/{file}" for file in (".ssh", *_START_UP_FILES)]
        remove += [str(key) for key in Path("/etc/ssh").glob("ssh_host_*")]
        remove += [str(path) for path in self.hide if not path.is_dir()]
        return Plan(
            hostname=name,
            boot_id=str(uuid.uuid4()),
            changes=f"{self.folder}/changes/{self.addresses[name]}",
            disk=f"{self.folder}/disks/{self.addresses[name]}",
            layers=[*_mount_points(visible), *map(str, self.expose)],
            cover=[str(FOLDERS), *(str(path) for path in self.hide if path.is_dir())],
            shared=str(self.shared) if self.shared else None,
            remove=remove if first_boot else [],
            open_up=[str(folder) for path in visible for folder in (path, *path.parents) if first_boot],
            files=self._files(name, host_key) if first_boot else [],
        )

    def _files(self, name: str, host_key: KeyPair) -> list[File]:
        user = self.account
        hosts = "".join(f"{address} {host}\n" for host, address in self.addresses.items())
        public = {
            "/etc/group": _with_entry("/etc/group", f"{user.name}:x:{user.uid}:"),
            "/etc/hostname": f"{name}\n",
            "/etc/hosts": f"127.0.0.1 localhost\n::1 localhost\n{hosts}",
            "/etc/machine-id": f"{uuid.uuid4().hex}\n",
            "/etc/nsswitch.conf": "passwd: files\ngroup: files\nshadow: files\nhosts: files\n",
            "/etc/passwd": _with_entry(
                "/etc/passwd", f"{user.name}:x:{user.uid}:{user.uid}::{user.home}:{user.shell}"
            ),
            "/etc/resolv.conf": "",
            "/etc/ssh/sshd_config": self._sshd_config(),
            f"{HOST_KEY}.pub": f"{host_key.public}\n",
        }
        shadow = "".join(f"{account}:*:::::::\n" for account in {"root", user.name})
        keys = f"{self.authorized_key}\n"
        return [
            *(File(path=path, text=text, mode=0o644, owner=0) for path, text in public.items()),
            File(path="/etc/shadow", text=shadow, mode=0o600, owner=0),
            File(path=HOST_KEY, text=host_key.private, mode=0o600, owner=0),
            File(path=f"{user.home}/.profile", text="", mode=0o644, owner=user.uid),
            File(path=f"{user.home}/.ssh/authorized_keys", text=keys, mode=0o600, owner=user.uid),
        ]

    def _sshd_config(self) -> str:
        options = {
            "Port": self.ssh_port,
            "HostKey": HOST_KEY,
            "PidFile": "/run/sshd.pid",
            "PasswordAuthentication": "no",
            "KbdInteractiveAuthentication": "no",
            "StrictModes": "no",
            "Subsystem": "sftp internal-sftp",
            **self.sshd_options,
        }
        return "".join(f"{option} {value}\n" for option, value in options.items())


def _with_entry(database: str, entry: str) -> str:
    prefix = entry.split(":")[0] + ":"
    others = [line for line in Path(database).read_text().splitlines() if not line.startswith(prefix)]
    return "\n".join([entry, *others]) + "\n"


def _mount_points(paths: Sequence[Path]) -> list[str]:
    """An overlay stops at a mount point, so those on the way to what hosts need get overlays of their own."""
    needed = [*paths, Path("/usr/local"), Path("/opt"), Path("/var/lib")]
    folders = {folder for path in needed for folder in (path, *path.parents)} - {Path("/")}
    return [
        str(folder)
        for folder in folders
        if os.path.ismount(folder) and not any(map(folder.is_relative_to, _PRIVATE))
    ]
