"""The processes and networks that contestants run in."""

import ctypes
import multiprocessing
import os
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from bench.paths import OPTSTATE, SCRATCH

T = TypeVar("T")

# A fork of a process that has already imported PyTorch starts in milliseconds.
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["bench.contestants.preload"])

libc = ctypes.CDLL(None, use_errno=True)


def isolated(function: Callable[..., T], *arguments: Any) -> T:
    """Calls a function in a process of its own, so that no contestant inherits another's heap or threads."""
    with ProcessPoolExecutor(1, FORKS) as process:
        return process.submit(function, *arguments).result()


@contextmanager
def scratch() -> Iterator[Path]:
    """Gives an empty directory, on a disk that has nothing left to write from an earlier contestant."""
    directory = Path(tempfile.mkdtemp(dir=SCRATCH))
    if libc.syncfs(descriptor := os.open(directory, os.O_RDONLY)):
        raise OSError(ctypes.get_errno(), "syncfs failed")
    os.close(descriptor)
    try:
        yield directory
    finally:
        shutil.rmtree(directory)


@dataclass(frozen=True)
class Route:
    """How a caller reaches its server."""

    name: str
    host: str = "127.0.0.1"
    interface: str = "lo"
    same_host: bool = False
    """The contestants may use Unix sockets and shared memory."""
    namespace: str | None = None
    """The server's network namespace, if that is not the caller's."""

    def command(self, *words: str | Path) -> list[str | Path]:
        """Returns a command that runs on the server's side."""
        return ["nsenter", f"--net={self.namespace}", *words] if self.namespace else list(words)

    def enter(self) -> None:
        """Moves this process to the server's side."""
        if self.namespace:
            with open(self.namespace) as namespace:
                if libc.setns(namespace.fileno(), 0):
                    raise OSError(ctypes.get_errno(), "setns failed")


TCP = Route("loopback TCP")
SAME_HOST = Route("same host", same_host=True)


@contextmanager
def started(command: list[str | Path]) -> Iterator[tuple[subprocess.Popen[str], str]]:
    """Runs a program until the block ends, and gives the last word of its first line, which says that it is ready."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            if not (line := process.stdout.readline()):
                raise RuntimeError(f"{command} did not start")
            yield process, line.split()[-1]
        finally:
            process.kill()


@contextmanager
def gigabit_link() -> Iterator[Route]:
    """Joins this network namespace to a new one by a veth pair, shaped to 1 Gbit/s each way."""
    with started(["unshare", "--net", "sh", "-c", "echo ready; exec sleep infinity"]) as (holder, _):
        far = Route("1 Gbit/s", "192.0.2.2", "wire", namespace=f"/proc/{holder.pid}/ns/net")
        subprocess.run(f"ip link add name wire type veth peer name wire netns {holder.pid}".split(), check=True)
        for side, address in ((TCP, "192.0.2.1"), (far, far.host)):
            for line in (
                f"ip address add {address}/24 dev wire",
                "ip link set lo up",
                "ip link set wire up",
                "tc qdisc add dev wire root tbf rate 1gbit burst 256kb latency 10ms",
            ):
                subprocess.run(side.command(*line.split()), check=True)
        # TensorPipe passes over an interface until the kernel has marked it as running, which can take a second.
        for side in (TCP, far):
            while b"state UP" not in subprocess.check_output(side.command("ip", "link", "show", "wire")):
                time.sleep(0.05)
        try:
            yield far
        finally:
            subprocess.run(["ip", "link", "delete", "wire"], check=True)


@dataclass(frozen=True)
class Server:
    address: str
    pid: int
    data: Path

    def peak_memory(self) -> int:
        """Returns the most bytes that the process has had resident, shared memory included."""
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{self.pid}/status").read_text())[0])

    def bytes_written(self) -> int:
        """Returns how much the process has sent to disks."""
        return int(re.findall(r"^write_bytes: (\d+)", Path(f"/proc/{self.pid}/io").read_text(), re.MULTILINE)[0])

    def disk_use(self) -> int:
        # A file that is pruned while du runs makes it fail, but it still prints the total.
        return int(subprocess.run(["du", "-sB1", self.data], capture_output=True).stdout.split()[0])


@contextmanager
def serving(data: Path, route: Route, *flags: str) -> Iterator[Server]:
    """Runs `optstate serve`, and ends it with SIGKILL."""
    with tempfile.TemporaryDirectory() as short:  # A socket's path has at most 107 bytes.
        listen = f"unix:{short}/socket" if route.same_host else f"{route.host}:0"
        if route.namespace:
            flags += ("--insecure",)  # The peer has no TLS either.
        command = route.command(OPTSTATE, "serve", "--listen", listen, "--data", data, "--log-level", "warn", *flags)
        with started(command) as (process, address):
            yield Server(address, process.pid, data)


@contextmanager
def fresh_server(route: Route, *flags: str) -> Iterator[Server]:
    with scratch() as data, serving(data, route, *flags) as server:
        yield server
