"""A Prefect API for the command line: the configured one, or else a server that lasts as long as we do.

Prefect's own temporary server would outlive a launcher that is killed, and die of its Ctrl-C.
"""

import fcntl
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import IO

import httpx
from prefect.client.orchestration import get_client
from prefect.settings import get_current_settings, temporary_settings

from prefect_horovod import prefect_compat
from prefect_horovod.model.errors import HorovodError

is_temporary = ContextVar("is_temporary", default=False)

_START_TIMEOUT = 180
_EXIT_TIMEOUT = 5


@contextmanager
def some_api() -> Iterator[None]:
    """Use the configured API, or a temporary server if there is none."""
    if get_current_settings().api.url:
        with errors_explained(), get_client(sync_client=True) as client:
            client.hello()
        yield
        return
    # It serves the user's blocks with their secrets, and any user of this machine can reach its port.
    login = f"launcher:{secrets.token_urlsafe(32)}"
    with _temporary_server(login) as url, temporary_settings({"api.url": url, "api.auth_string": login}):
        token = is_temporary.set(True)
        try:
            yield
            prefect_compat.drain_workers(_EXIT_TIMEOUT)
        finally:
            is_temporary.reset(token)


@contextmanager
def errors_explained() -> Iterator[None]:
    """Turn a failed request to the API into a HorovodError of one line."""
    try:
        yield
    except httpx.HTTPError as error:
        url = httpx.URL(get_current_settings().api.url or "").copy_with(userinfo=b"")
        reason = str(error).partition("\n")[0] or type(error).__name__
        raise HorovodError(f"Prefect's API at {url} can't be used: {reason}") from None


@contextmanager
def _temporary_server(login: str) -> Iterator[str]:
    """On the user's own database, so that `prefect server start` shows the run later."""
    settings = get_current_settings()
    settings.home.mkdir(parents=True, exist_ok=True)
    print("No Prefect API is configured, so a temporary server is starting.", file=sys.stderr)
    with socket.create_server(("127.0.0.1", 0)) as listener, tempfile.TemporaryFile() as log:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/api"
        server = subprocess.Popen(
            [sys.executable, "-m", __name__, str(listener.fileno())],
            env={
                **os.environ,
                "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
                "PREFECT_SERVER_API_AUTH_STRING": login,
                "PREFECT_UI_ENABLED": "false",
            },
            cwd=settings.home,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            pass_fds=[listener.fileno()],
            start_new_session=True,
        )
        try:
            _wait_until_ready(server, url, log)
            yield url
        finally:
            with suppress(subprocess.TimeoutExpired):
                server.communicate(timeout=_EXIT_TIMEOUT)
            server.kill()
            server.wait()


def _wait_until_ready(server: "subprocess.Popen[bytes]", url: str, log: IO[bytes]) -> None:
    deadline = time.monotonic() + _START_TIMEOUT
    with httpx.Client(trust_env=False, timeout=1) as client:
        while server.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.HTTPError):
                client.get(f"{url}/health")
                return
    log.seek(0)
    said = log.read().decode(errors="replace").strip().splitlines()[-1:] or ["it said nothing"]
    raise HorovodError(f"Prefect's temporary server didn't start: {said[0]}")


def _serve(descriptor: int) -> None:
    """Serve the API until standard input ends, as it does when the launcher is gone."""
    import uvicorn

    if not (app := prefect_compat.server_app()):
        sys.exit(1)  # The launcher shows the warning, which is our last line.
    server = uvicorn.Server(uvicorn.Config(app, log_level="error", lifespan="on"))
    # Two servers that start at once would both migrate the database.
    turn = open(get_current_settings().home / "prefect-horovod.lock", "w")  # noqa: SIM115
    fcntl.flock(turn, fcntl.LOCK_EX)

    def attend() -> None:
        while not server.started:
            time.sleep(0.05)
        turn.close()
        os.read(0, 1)
        server.should_exit = True
        time.sleep(_EXIT_TIMEOUT)
        os._exit(0)

    threading.Thread(target=attend, daemon=True).start()
    server.run([socket.socket(fileno=descriptor)])


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
