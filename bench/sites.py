"""Hosts on slow links of their own, around a hub whose link is not shaped."""

import fcntl
import multiprocessing
import os
import select
import struct
import subprocess
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from bench.processes import Route, started

HUB = Route("hub", "192.0.2.1", "hub")
_HUB_MAC = "02:00:00:00:00:01"
_SHAPE = "root tbf rate 100mbit burst 64kb latency 50ms"
_DELAYED_MTU = 9000  # Fewer frames leave the cores to the contestants.
_TUNSETIFF, _TAP_WITHOUT_HEADER = 0x400454CA, 0x1002


def _run(*lines: str, route: Route = HUB) -> None:
    for line in lines:
        subprocess.run(route.command(*line.split()), check=True)


@contextmanager
def shaped_sites(count: int, round_trip: float) -> Iterator[list[Route]]:
    """Gives hosts with 100 Mbit/s each way, and a round trip of so many seconds between any two or to the hub."""
    with ExitStack() as stack:
        _run(f"ip link add name hub address {_HUB_MAC} type bridge", f"ip address add {HUB.host}/24 dev hub")
        stack.callback(_run, "ip link delete hub")
        sites = []
        ends: dict[int, tuple[int, bool]] = {}
        for index in range(count):
            holder, _ = stack.enter_context(
                started(["unshare", "--net", "sh", "-c", "echo ready; exec sleep infinity"])
            )
            port = f"port{index}"
            site = Route(port, f"192.0.2.{10 + index}", f"wire{index}", namespace=f"/proc/{holder.pid}/ns/net")
            if round_trip:
                near, far = (stack.enter_context(_tap(name)) for name in (port, site.interface))
                ends |= {near: (far, False), far: (near, True)}
            else:
                _run(f"ip link add name {port} type veth peer name {site.interface}")
                stack.callback(_run, f"ip link delete {port}")
            _run(f"ip link set {site.interface} netns {holder.pid}", f"ip link set {port} master hub up")
            _run(f"tc qdisc add dev {port} {_SHAPE}")
            _run(f"ip address add {site.host}/24 dev {site.interface}", "ip link set lo up", route=site)
            _run(f"ip link set {site.interface} up", f"tc qdisc add dev {site.interface} {_SHAPE}", route=site)
            sites.append(site)
        _run("ip link set hub up")
        if round_trip:
            stack.enter_context(_delay_line(ends, round_trip / 2))
        yield sites


@contextmanager
def _tap(name: str) -> Iterator[int]:
    with open("/dev/net/tun", "r+b", buffering=0) as device:
        fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH", name.encode(), _TAP_WITHOUT_HEADER))
        _run(f"ip link set {name} mtu {_DELAYED_MTU}")
        yield device.fileno()


@contextmanager
def _delay_line(ends: dict[int, tuple[int, bool]], seconds: float) -> Iterator[None]:
    """Stands in for netem, which not every kernel has."""
    relay = multiprocessing.get_context("fork").Process(target=_relay, args=(ends, seconds))
    relay.start()
    try:
        yield
    finally:
        relay.kill()
        relay.join()


def _relay(ends: dict[int, tuple[int, bool]], seconds: float) -> None:
    """Delays each frame once on its way: as it leaves a site, or else as it comes from the hub."""
    hub = bytes.fromhex(_HUB_MAC.replace(":", ""))
    waiting: deque[tuple[float, int, bytes]] = deque()
    while True:
        timeout = max(0, waiting[0][0] - time.monotonic()) if waiting else None
        for source in select.select(ends, [], [], timeout)[0]:
            (target, leaves_site), frame = ends[source], os.read(source, 2 * _DELAYED_MTU)
            if leaves_site or frame[6:12] == hub:
                waiting.append((time.monotonic() + seconds, target, frame))
            else:
                os.write(target, frame)
        while waiting and waiting[0][0] <= time.monotonic():
            os.write(*waiting.popleft()[1:])
