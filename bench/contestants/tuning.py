"""The settings of the PyTorch peers."""

import os
from dataclasses import dataclass, replace

import torch

from bench.processes import Route, libc
from bench.workload import Job

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


@dataclass(frozen=True)
class Tuning:
    """The defaults are PyTorch's."""

    transports: tuple[str, ...] = ()
    channels: tuple[str, ...] = ()
    torch_threads: int | None = None
    rpc_threads: int = 16
    huge_pages: bool = False
    """RPC allocates each tensor that it receives, and in 4 KiB pages the faults cost more than the transfer."""
    keep_heap: bool = False
    """Stops glibc from returning blocks under 32 MiB to the kernel, which would zero them again for every step."""
    checksum: bool = True
    """Whether torch.save computes a CRC."""

    def apply(self) -> None:
        """Must come before the process's first tensor."""
        os.environ["THP_MEM_ALLOC_ENABLE"] = str(int(self.huge_pages))
        torch.serialization.set_crc32_options(self.checksum)
        if self.torch_threads:
            torch.set_num_threads(self.torch_threads)
        if self.keep_heap:
            for option, value in ((_M_MMAP_THRESHOLD, 32 << 20), (_M_ARENA_MAX, 1), (_M_TRIM_THRESHOLD, -1)):
                libc.mallopt(option, value)


TUNED = Tuning(rpc_threads=4, huge_pages=True, keep_heap=True, checksum=False)


def candidates(job: Job, route: Route) -> list[Tuning]:
    """Returns the settings that may be the fastest. The benchmark runs each, and takes the best."""
    large = job.model.size > 1_000_000
    if route.same_host:  # The shm transport spins, and so takes a core from the work.
        paths = [("shm", "cma" if large else "basic"), ("uv", "cma")]
    elif route.namespace or job.model.size < 1_000_000:
        paths = [("uv", "basic")]
    else:
        paths = [("uv", "mpt_uv"), ("uv", "basic")]
    tuned = replace(TUNED, torch_threads=1 if job.model.size >= 25_000_000 else None)
    return [replace(tuned, transports=(transport,), channels=(channel,)) for transport, channel in paths]
