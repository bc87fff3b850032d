"""Fetches the shared memory that a server on this machine offers to a stream."""

import fcntl
import mmap
import os
import socket
import struct
import sys

from optstate._connection import parents_only

_HANDOVER_SECONDS = 10.0


def fetch_region(name: str, size: int) -> memoryview | None:
    """Maps the first bytes of an offer. None if it is out of reach, as it is for another user or container."""
    if sys.platform != "linux" or not name:
        return None
    descriptors: list[int] = []
    try:
        with socket.socket(socket.AF_UNIX) as server:
            server.settimeout(_HANDOVER_SECONDS)
            server.connect("\0" + name)
            _, user, _ = struct.unpack("iII", server.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
            if user == os.geteuid():
                descriptors = socket.recv_fds(server, 1, 1)[1]
        # Memory that could shrink would kill this process at its next touch.
        if not descriptors or not fcntl.fcntl(descriptors[0], fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK:
            return None
        memory = parents_only(mmap.mmap(descriptors[0], size))
        memory.madvise(mmap.MADV_DONTFORK)
        return memoryview(memory)
    except (OSError, ValueError):
        return None
    finally:
        for descriptor in descriptors:
            os.close(descriptor)
