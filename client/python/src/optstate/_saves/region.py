"""Memory that is used for every save, and that a server on this machine can map."""

import ctypes
import fcntl
import mmap
import os
import socket
import struct
import sys
import weakref

import numpy as np

from optstate._connection import parents_only

HUGE_PAGE = 2 << 20
_MAP_FIXED, _MADV_HUGEPAGE, _MADV_COLLAPSE = 0x10, 14, 25
_HANDOVER_SECONDS = 10.0

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def prefer_huge_pages(address: int, size: int) -> None:
    """Spares fresh private memory most of its page faults, which cost more than a copy into it."""
    if size >= HUGE_PAGE and sys.platform == "linux":
        start = address + -address % mmap.PAGESIZE
        _libc.madvise(start, size - mmap.PAGESIZE, _MADV_HUGEPAGE)


class Region:
    def __init__(self, size: int) -> None:
        self.size = max(size + -size % HUGE_PAGE, HUGE_PAGE)
        # The spare room lets the region start on a huge page. This object unmaps all of it, once no array is left.
        self._mapping = parents_only(mmap.mmap(-1, self.size + HUGE_PAGE, flags=mmap.MAP_PRIVATE))
        whole = np.frombuffer(self._mapping, np.uint8)
        skip = -whole.ctypes.data % HUGE_PAGE
        self.bytes = whole[skip : skip + self.size]
        self.address: int = self.bytes.ctypes.data
        self._descriptor: int | None = None
        if sys.platform == "linux":
            self._share()

    def populate(self, start: int, end: int) -> None:
        """Backs a range with huge pages. Most hosts give shared memory none unless they are asked in this way."""
        if self._descriptor is None:
            return
        for offset in range(start + -start % HUGE_PAGE, end, HUGE_PAGE):
            self.bytes[offset] = 0  # The kernel collapses only a range that has a page.
            _libc.madvise(self.address + offset, HUGE_PAGE, _MADV_COLLAPSE)

    def hand_over(self, name: str) -> bool:
        """Gives the memory to the server at a socket. False if it is out of reach, as in another container."""
        if self._descriptor is None or not name:
            return False
        try:
            with socket.socket(socket.AF_UNIX) as server:
                server.settimeout(_HANDOVER_SECONDS)
                server.connect("\0" + name)
                _, user, _ = struct.unpack("iII", server.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
                if user != os.geteuid():
                    return False
                socket.send_fds(server, [b"\0"], [self._descriptor])
                return bool(server.recv(1))
        except OSError:
            return False

    def discard(self) -> None:
        """Frees the memory now, although a server or a forked child may still hold its descriptor."""
        if self._descriptor is not None:
            _libc.madvise(self.address, self.size, mmap.MADV_REMOVE)

    def _share(self) -> None:
        descriptor = os.memfd_create("optstate-save", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        weakref.finalize(self, os.close, descriptor).atexit = False
        os.ftruncate(descriptor, self.size)
        fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
        protection, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
        if _libc.mmap(self.address, self.size, protection, flags, descriptor, 0) != self.address:
            raise OSError(ctypes.get_errno(), f"cannot map {self.size:,} bytes for saves")
        self._mapping.madvise(mmap.MADV_DONTFORK)
        self._descriptor = descriptor
