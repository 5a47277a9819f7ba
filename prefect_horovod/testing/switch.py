"""What a sandbox's hosts have in common: a subnet, a bridge and a folder."""

import fcntl
import json
import os
import random
import shutil
from ipaddress import IPv4Network
from pathlib import Path

from prefect_horovod.testing.system import Holder, SandboxError, call, ip

FOLDERS = Path("/var/lib/prefect-horovod-sandbox")
# Set aside for network tests by RFC 2544, so it is never a real peer's.
_ADDRESSES = IPv4Network("198.18.0.0/15")

# The hosts' changed files are kept in this namespace's memory, where they outlast a power cut.
_HOLD = """
    mount -t tmpfs -o mode=700 changes "$1/changes"
    ip link add switch up type bridge mcast_snooping 0
    echo $$
    read -r _ || true
    umount --lazy "$1/changes"
    rm -rf --one-file-system "$1"
"""


class Switch:
    """The bridge lies in a namespace of its own, out of reach of the machine's firewall and Docker's."""

    def __init__(self) -> None:
        self.subnet, self.folder, lock = _claim()
        self.launcher_address = str(self.subnet[254])
        self._uplink = "sandbox-{}-{}".format(*self.subnet.network_address.packed[1:3])
        try:
            (self.folder / "changes").mkdir()
            hold = ["unshare", "--net", "--mount", "sh", "-ec", _HOLD, "switch", str(self.folder)]
            self._holder = Holder(hold, keep_open=[lock])
        finally:
            os.close(lock)
        self.pid = self._holder.pid
        try:
            ip(
                f"link add {self._uplink} type veth peer name launcher netns {self.pid}",
                f"address add {self.launcher_address}/24 dev {self._uplink}",
                f"link set {self._uplink} up",
            )
            self.configure("link set launcher master switch up")
        except BaseException:
            self._holder.release()
            raise

    def configure(self, *commands: str) -> None:
        ip(*commands, inside=self.pid)

    def close(self) -> None:
        try:
            # The kernel would remove it too, but in its own time.
            self.configure("link delete launcher")
        finally:
            self._holder.release()


def _claim() -> tuple[IPv4Network, Path, int]:
    """A free subnet, a new folder named after it, and the lock that keeps both ours."""
    FOLDERS.mkdir(exist_ok=True)
    turn = os.open(FOLDERS, os.O_RDONLY)
    try:
        fcntl.flock(turn, fcntl.LOCK_EX)
        for folder in FOLDERS.iterdir():
            _remove_if_abandoned(folder)
        subnets = list(_ADDRESSES.subnets(new_prefix=24))
        # Not in order: a connection that is left over from the last sandbox mustn't reach this one.
        random.SystemRandom().shuffle(subnets)
        routes = _routes()
        for subnet in subnets:
            folder = FOLDERS / str(subnet.network_address)
            if not folder.exists() and not any(subnet.overlaps(route) for route in routes):
                folder.mkdir()
                lock = os.open(folder, os.O_RDONLY)
                fcntl.flock(lock, fcntl.LOCK_EX)
                return subnet, folder, lock
    finally:
        os.close(turn)
    raise SandboxError(f"this machine's routes leave no free subnet in {_ADDRESSES}")


def _remove_if_abandoned(folder: Path) -> None:
    try:
        lock = os.open(folder, os.O_RDONLY)
    except FileNotFoundError:
        return
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        shutil.rmtree(folder, ignore_errors=True)
    except BlockingIOError:
        pass
    finally:
        os.close(lock)


def _routes() -> list[IPv4Network]:
    listed = json.loads(call(["ip", "-4", "-json", "route", "show", "table", "all"]) or "[]")
    routes = [IPv4Network(route["dst"], strict=False) for route in listed if route["dst"] != "default"]
    # VPNs write a default route as 0.0.0.0/1 and 128.0.0.0/1.
    return [route for route in routes if route.prefixlen > 1]
