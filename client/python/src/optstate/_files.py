"""The files that exports write and imports read."""

import base64
import fcntl
import json
import os
import subprocess
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from optstate import _binary
from optstate.errors import InvalidArgument


class Model:
    """A file, or a model in shards as if it were one file. The binary says how those fit together."""

    def __init__(self, path: Path) -> None:
        done = subprocess.run([_binary.PATH, "layout", "--", path], stdin=subprocess.DEVNULL, capture_output=True)
        if done.returncode:
            raise InvalidArgument(done.stderr.decode(errors="replace").removeprefix("optstate: ").strip())
        layout = json.loads(done.stdout) or {"ranges": [{"path": path, "offset": 0, "length": path.stat().st_size}]}
        self._header = base64.b64decode(layout.get("header") or "")
        self._ranges = layout["ranges"]
        for part in self._ranges:  # A pipe, or a file that cannot be read, must fail here, not on the sending thread.
            with open(part["path"], "rb") as file:
                os.pread(file.fileno(), 1, 0)

    def pieces(self, size: int) -> Iterator[bytes]:
        for offset in range(0, len(self._header), size):
            yield self._header[offset : offset + size]
        for part in self._ranges:
            end = part["offset"] + part["length"]
            with open(part["path"], "rb") as file:
                for offset in range(part["offset"], end, size):
                    yield os.pread(file.fileno(), min(size, end - offset), offset)


@contextmanager
def appearing_whole(target: Path) -> Iterator[BinaryIO]:
    """Yields a file that takes the target's place, durably, if the block succeeds.

    Where the file system allows, it has no name until then, so a killed process leaves nothing. Elsewhere it is
    locked, and the next export to the folder removes one that no longer is, as the command does.
    """
    _remove_abandoned(target.parent)
    partial = f".optstate-{uuid.uuid4().hex}.partial"
    folder = os.open(target.parent, os.O_RDONLY)
    try:
        nameless = _create_nameless(folder)
        with nameless or open(target.with_name(partial), "xb") as file:
            with suppress(OSError):  # Without locks, nobody removes it either.
                fcntl.flock(file, fcntl.LOCK_EX)
            yield file
            file.flush()
            os.fsync(file.fileno())
            if nameless:
                os.link(f"/proc/self/fd/{file.fileno()}", partial, dst_dir_fd=folder)
            target.with_name(partial).replace(target)
        os.fsync(folder)
    finally:
        os.close(folder)
        target.with_name(partial).unlink(missing_ok=True)


def _create_nameless(folder: int) -> BinaryIO | None:
    try:
        return open(os.open(".", os.O_TMPFILE | os.O_WRONLY, 0o666, dir_fd=folder), "wb")
    except (AttributeError, OSError):
        return None


def _remove_abandoned(folder: Path) -> None:
    for path in folder.glob(".optstate-*.partial"):
        with suppress(OSError), open(path, "r+b") as file:
            info = path.stat()
            if info.st_size or time.time() - info.st_mtime > 60:  # A new one may be about to be locked.
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                path.unlink()
