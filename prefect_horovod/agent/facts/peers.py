"""TCP between hosts: listening as MPI would, connecting to the others, and timing a stream."""

import errno
import os
import select
import socket
import struct
import threading
import time
from contextlib import suppress
from typing import Dict, List, Optional, Tuple

from ..protocol import RENDEZVOUS_PORTS, AgentError, ErrorKind

_AT_ONCE = 128  # Well within the lowest usual `ulimit -n`.
_LISTEN_TIMEOUT = 120
_BLOCK_BYTES = 1 << 18
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)  # One packet, and no port is left in TIME_WAIT.

_listeners: Dict[int, socket.socket] = {}


def listen(ranges: List[Tuple[int, int]], stream: bool = False) -> List[int]:
    """A port from each range; (0, 0) is any. It sends nothing or, with `stream`, zeros."""
    ports = []
    for first, last in ranges:
        listener = _bind(first, last)
        ports.append(listener.getsockname()[1])
        _listeners[ports[-1]] = listener
        threading.Thread(target=_serve, args=(listener, stream), daemon=True).start()
    return ports


def close(ports: List[int]) -> None:
    for port in ports:
        with suppress(KeyError, OSError):
            _listeners.pop(port).shutdown(socket.SHUT_RDWR)  # Wakes the thread, which closes it.


def _bind(first: int, last: int) -> socket.socket:
    for port in range(first, last + 1):
        listener = socket.socket()
        try:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(("", port))
            listener.listen(4096)
            return listener
        except OSError:
            listener.close()
    raise AgentError(ErrorKind.PORTS, f"no TCP port from {first} to {last} is free")


def _serve(listener: socket.socket, stream: bool) -> None:
    listener.settimeout(_LISTEN_TIMEOUT)
    with listener, suppress(OSError):
        while True:
            with suppress(ConnectionAbortedError):
                connection = listener.accept()[0]
                if stream:
                    threading.Thread(target=_send_zeros, args=(connection,), daemon=True).start()
                else:
                    connection.close()
                    if not select.select([listener], [], [], 0)[0]:
                        time.sleep(0.05)  # The kernel answers probes by itself, so they can gather.


def _send_zeros(connection: socket.socket) -> None:
    block = bytes(_BLOCK_BYTES)
    with connection, suppress(OSError):
        connection.settimeout(5)
        while True:
            connection.sendall(block)


def connect(targets: List[Tuple[str, int]], timeout: float) -> List[Optional[str]]:
    """For each target, None if it took the connection, or else what happened."""
    outcomes: List[Optional[str]] = []
    for start in range(0, len(targets), _AT_ONCE):
        outcomes += _connect_together(targets[start : start + _AT_ONCE], timeout)
    return outcomes


def _connect_together(targets: List[Tuple[str, int]], timeout: float) -> List[Optional[str]]:
    probes: List[socket.socket] = []
    try:
        poller, codes = select.poll(), {}
        for address, port in targets:
            probe = socket.socket(socket.AF_INET, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
            probes.append(probe)
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
            codes[probe.fileno()] = probe.connect_ex((address, port))
        waiting = {probe.fileno(): probe for probe in probes if codes[probe.fileno()] == errno.EINPROGRESS}
        for descriptor in waiting:
            poller.register(descriptor, select.POLLOUT)
        until = time.monotonic() + timeout
        while waiting:
            ready = poller.poll(max(0, until - time.monotonic()) * 1000)
            if not ready:
                break
            for descriptor, _ in ready:
                poller.unregister(descriptor)
                codes[descriptor] = waiting.pop(descriptor).getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        return [_in_words(codes[probe.fileno()]) for probe in probes]
    finally:
        for probe in probes:
            probe.close()


def _in_words(code: int) -> Optional[str]:
    if code == errno.EINPROGRESS:
        return "no answer"
    return os.strerror(code).lower() if code else None


def measure(address: str, port: int, seconds: float) -> float:
    """Bytes a second from a peer that streams."""
    buffer = bytearray(_BLOCK_BYTES)
    with socket.socket() as connection:
        connection.settimeout(3)
        connection.connect((address, port))
        connection.recv(1)
        began, received = time.monotonic(), 0
        while time.monotonic() - began < seconds:
            received += connection.recv_into(buffer)
        return received / (time.monotonic() - began)


def reaches(address: str, port: int, timeout: float) -> bool:
    """Whether a machine answers at that address. One that refuses the connection is there, too."""
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as probe:
        probe.settimeout(timeout)
        try:
            probe.connect((address, port))
        except OSError as error:
            return isinstance(error, ConnectionRefusedError)
    return True


def free_ports(count: int) -> List[int]:
    first, last = RENDEZVOUS_PORTS
    start, found = int.from_bytes(os.urandom(2), "big"), []
    for offset in range(1000):
        port = first + (start + offset) % (last + 1 - first)
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("", port))
            found.append(port)
        if len(found) == count:
            return found
    raise AgentError(ErrorKind.PORTS, f"no TCP port from {first} to {last} is free")
