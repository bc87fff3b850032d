"""A server that belongs to this process."""

import os
import re
import shutil
import subprocess
import tempfile
import threading
import time
import weakref
from pathlib import Path

from optstate import _binary
from optstate.errors import Unavailable

_MAX_SOCKET_DIRECTORY = 70  # A socket's whole path must fit in 104 bytes.
_HANDOVER_SECONDS = 15.0
_STOP_SECONDS = 120.0
# The variables for limits still apply.
_FOR_SHARED_SERVERS = re.compile(r"OPTSTATE_(?!MEMORY_|ROUND_|MAX_|MIN_|STALL_|TRANSFER_|SNAPSHOT_|LOG_)")

_lock = threading.RLock()
_running: dict[tuple[int, Path], "LocalServer"] = {}


class LocalServer:
    """Serves one data directory on a private Unix socket, for as long as a client of this process uses it."""

    def __init__(self, data: Path) -> None:
        self._key = (os.getpid(), data)
        self._users = 0
        short = len(os.fsencode(tempfile.gettempdir())) <= _MAX_SOCKET_DIRECTORY
        self._private = Path(tempfile.mkdtemp(prefix="optstate-", dir=None if short else "/tmp"))
        self.address = f"unix:{self._private}/socket"
        self.process: subprocess.Popen[bytes] | None = None
        self._stop = weakref.finalize(self, self._shut_down)

    @classmethod
    def acquire(cls, data: Path) -> "LocalServer":
        """Returns the running server of a directory. Each call needs its `release`."""
        with _lock:
            key = (os.getpid(), data)
            server = _running[key] = _running.get(key) or cls(data)
            server._users += 1
            try:
                server.ensure_running()
            except BaseException:
                server.release()
                raise
            return server

    def release(self) -> None:
        with _lock:
            self._users -= 1
            if not self._users:
                del _running[self._key]
                self._stop()

    def ensure_running(self) -> None:
        """Starts the server, or starts it again if something has killed it."""
        with _lock:
            if not self._stop.alive or (self.process and self.process.poll() is None):
                return
            deadline = time.monotonic() + _HANDOVER_SECONDS
            while complaint := self._start():
                # The server of a script that was just killed holds the directory until it has shut down.
                if "in use" not in complaint or time.monotonic() > deadline:
                    raise Unavailable(f"could not start a server for {self._key[1]}: {complaint}")
                time.sleep(0.1)

    def _start(self) -> str:
        """Returns why the server did not start, or nothing."""
        parent, data = self._key
        command = [_binary.PATH, "serve", "--listen", self.address, "--data", str(data), "--parent", str(parent)]
        env = {name: value for name, value in os.environ.items() if not _FOR_SHARED_SERVERS.match(name)}
        with open(self._private / "log", "w+b") as log:
            # In a session of its own, the server does not get the Ctrl-C that is meant for the script.
            self.process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log, start_new_session=True, env=env
            )
            assert self.process.stdout
            with self.process.stdout as output:
                if output.readline().startswith(b"listening on"):
                    return ""
            status = self.process.wait()
            log.seek(0)
            return log.read().decode(errors="replace").strip() or f"it ended with status {status}"

    def _shut_down(self) -> None:
        if os.getpid() != self._key[0]:
            return
        if self.process:
            self.process.terminate()
            self.process.wait(_STOP_SECONDS)
        shutil.rmtree(self._private, ignore_errors=True)
