"""A real server that a test can kill, and a relay in front of it that can lose bytes."""

import os
import signal
import socket
import subprocess
import threading
import time
from contextlib import suppress

from optstate import _binary


class Server:
    def __init__(self, data):
        self.data = data
        self.address = "127.0.0.1:0"
        self.start()

    def start(self):
        command = [_binary.PATH, "serve", "--listen", self.address, "--data", self.data, "--parent", str(os.getpid())]
        with open(f"{self.data}.log", "a") as log:
            self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True)
        with self.process.stdout as output:
            line = output.readline()
        assert line.startswith("listening on "), f"see {self.data}.log"
        self.address = line.split()[-1]

    def kill(self):
        self.process.send_signal(signal.SIGKILL)
        self.process.wait()

    def restart(self):
        self.kill()
        self.start()


class Relay:
    """Passes TCP connections on to a server."""

    def __init__(self, server):
        self._server = server
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = []
        self._losing = set()
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.sent = self.received = 0
        self._trap = None
        threading.Thread(target=self._accept, daemon=True).start()

    def after(self, count, action):
        """Holds up the client's bytes and runs an action, once it has sent this many more."""
        self._trap = self.sent + count, action

    def lose_replies(self):
        """Drops what the server says on the connections that are open now."""
        self._losing.update(self._sockets)

    def cut(self):
        sockets, self._sockets = self._sockets, []
        for end in sockets:
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()

    def _accept(self):
        with suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                host, port = self._server.address.split(":")
                far = socket.socket()
                if far.connect_ex((host, int(port))):
                    near.close()
                    far.close()
                    continue
                self._sockets += [near, far]
                for arguments in ((near, far, True), (far, near, False)):
                    arguments[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pump, args=arguments, daemon=True).start()

    def _pump(self, source, sink, to_server):
        with source, suppress(OSError):
            while data := source.recv(1 << 16):
                if to_server:
                    self.sent += len(data)
                    if self._trap and self.sent > self._trap[0]:
                        (_, action), self._trap = self._trap, None
                        action()
                else:
                    self.received += len(data)
                if to_server or source not in self._losing:
                    sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited too long"
        time.sleep(0.005)


def interrupt_when(condition):
    """Presses Ctrl-C once a condition holds."""

    def press():
        wait_until(condition)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
    threading.Thread(target=press, daemon=True).start()
