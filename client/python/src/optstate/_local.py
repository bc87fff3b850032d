"""The server of a folder, which the scripts and commands on one machine share.

The binary finds or becomes that server. It runs for as long as some client keeps a connection open to it: a hold.
"""

import os
import socket
import subprocess
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from optstate import _binary
from optstate.errors import Error, Unavailable

_READY = b"listening on "
_TRIES = 20  # A server may stop between giving its address and the hold, or be signalled before it can ignore that.
_STOP_SECONDS = 120.0

_holds: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _drop_inherited_holds() -> None:
    """A loader's worker that outlives a killed script must not keep the server."""
    for hold in _holds:
        hold.close()


os.register_at_fork(after_in_child=_drop_inherited_holds)


class LocalServer:
    """One client's hold on the server of a folder."""

    def __init__(self, data: Path) -> None:
        self.address = ""
        self.pid = 0
        self.process: subprocess.Popen[bytes] | None = None
        """The process that was started last, which has ended if the folder had a server already."""
        self.closers: list[Callable[[], None]] = []
        """They close the client's other connections, which would keep the server too."""
        self._data = data
        self._lock = threading.RLock()
        self._hold: socket.socket | None = None
        self._let_go = weakref.finalize(self, _let_go, None, self.closers)

    @classmethod
    def acquire(cls, data: Path) -> "LocalServer":
        """Holds the server of a folder until `release`."""
        server = cls(data)
        server.ensure_running()
        return server

    def release(self) -> None:
        """Returns once the server has saved its sessions and stopped, if this was its last client."""
        with self._lock:
            self._let_go()

    def ensure_running(self) -> None:
        """Takes a hold, unless the last one is still good or has been released."""
        with self._lock:
            if not self._let_go.alive or (self._hold and _is_open(self._hold)):
                return
            for _ in range(_TRIES):
                if self._start() and self._take_hold():
                    return
            raise Unavailable(f"the server of {self._data} keeps ending at its start")

    def _start(self) -> bool:
        command = [_binary.PATH, "local", "--insist", "--", str(self._data)]
        # In a session of its own, the server is not stopped by the Ctrl-Z that is meant for the script.
        process = self.process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, start_new_session=True
        )
        threading.Thread(target=process.wait, name="optstate-local", daemon=True).start()
        assert process.stdout
        complaint = b""
        with process.stdout as output:
            for line in output:
                if line.startswith(_READY):
                    self.address = os.fsdecode(line.removeprefix(_READY).removesuffix(b"\n"))
                    return True
                complaint += line.removeprefix(b"optstate: ")
        if complaint:
            raise Unavailable(
                f"could not start a server for {self._data}: {complaint.decode(errors='replace').strip()}"
            )
        return False

    def _take_hold(self) -> bool:
        hold = socket.socket(socket.AF_UNIX)
        _holds.add(hold)
        hold.settimeout(None)
        with suppress(OSError):
            hold.connect(self.address.removeprefix("unix:") + ".hold")
            if greeting := hold.recv(32):
                if self._hold:
                    self._hold.close()
                self._let_go.detach()
                self.pid, self._hold = int(greeting), hold
                self._let_go = weakref.finalize(self, _let_go, hold, self.closers)
                return True
        hold.close()
        return False


def _is_open(hold: socket.socket) -> bool:
    try:
        return bool(hold.recv(1, socket.MSG_DONTWAIT | socket.MSG_PEEK))
    except OSError as error:
        return isinstance(error, BlockingIOError)


def _let_go(hold: socket.socket | None, closers: list[Callable[[], None]]) -> None:
    if hold is None or hold.fileno() < 0:  # A forked child has closed it.
        return
    for close in closers:
        close()
    complaint = b""
    with hold, suppress(OSError):  # The server has died.
        hold.shutdown(socket.SHUT_WR)
        hold.settimeout(_STOP_SECONDS)
        complaint = hold.recv(4096)
    if complaint:
        raise Error(f"the server could not save its sessions as it stopped: {complaint.decode(errors='replace')}")
