"""The ways to save a PyTorch model and its optimizer, each at its best settings."""

import os
import shutil
import time
import warnings
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Protocol

import torch
import torch.distributed as dist
import xxhash
from torch import nn
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType, async_save
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.utils.serialization import config as serialization

import optstate.torch
from optstate._saves import streams
from optstate._saves.staging import Staging


class Saver(Protocol):
    def save(self) -> None:
        """Returns once the loop may go on."""

    def durable_at(self) -> float | None:
        """Returns when the last save was synced, by `time.monotonic`, or None if it has not been."""

    def tidy(self) -> None:
        """Is called between saves, off the clock."""

    def check(self) -> None:
        """Fails unless the last save holds the present state."""


def assert_same(first: Any, second: Any) -> None:
    """Compares the tensors in two nests of dicts."""
    if isinstance(first, dict):
        for key, value in first.items():
            assert_same(value, second[key])
    elif isinstance(first, torch.Tensor) and not torch.equal(first, second):
        raise AssertionError("the saved state is not the one that was trained")


def skip_checksums() -> None:
    """Does for every thread what `set_crc32_options` does for one."""
    serialization._config["save.compute_crc32"].default = False  # type: ignore[attr-defined]


def state_of(model: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}


def _blank(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _blank(value) for key, value in state.items()}
    return torch.empty_like(state) if isinstance(state, torch.Tensor) else state


def sync_directory(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


class Ours:
    def __init__(self, model: nn.Module, optimizer: Optimizer, address: str) -> None:
        self._model, self._optimizer = model, optimizer
        self._client = optstate.connect(address)
        self._run = optstate.torch.Run(self._client, "bench", model=model, optimizer=optimizer, every=1)

    def save(self) -> None:
        self._run.commit()

    def durable_at(self) -> float | None:
        return 0.0 if dist.is_initialized() and dist.get_rank() else self._run._saver.writer.written_at

    def tidy(self) -> None:
        pass

    def check(self) -> None:
        self._run.flush()
        tensors = _tensors(state_of(self._model, self._optimizer))
        whole = [each.full_tensor() if isinstance(each, DTensor) else each for each in tensors]
        if self._run._saver.leads:
            check_session(self._client, [tensor.numpy(force=True) for tensor in whole])


def check_session(client: optstate.Client, arrays: list[Any]) -> None:
    """Fails unless the session holds these values, under whatever names."""
    staging = Staging()
    streams.load(client._connection, "bench", None, staging)
    stored = {xxhash.xxh3_128_digest(staging.bytes_of(index).data) for index in range(len(staging.specs))}
    staging.release()
    if not {xxhash.xxh3_128_digest(array.ravel().data) for array in arrays} <= stored:
        raise AssertionError("the saved state is not the one that was trained")


def _tensors(state: Any) -> list[torch.Tensor]:
    if isinstance(state, dict):
        return [tensor for value in state.values() for tensor in _tensors(value)]
    return [state] if isinstance(state, torch.Tensor) else []


class _Peer:
    """Writes each save to a new folder. Deleting the older ones is not charged to it."""

    def __init__(self, model: nn.Module, optimizer: Optimizer, directory: str) -> None:
        self._model, self._optimizer = model, optimizer
        self._directory = Path(directory)
        self._saves = 0
        self._durable_at: float | None = None
        self._leads = not dist.is_initialized() or dist.get_rank() == 0

    def durable_at(self) -> float | None:
        return self._durable_at

    def tidy(self) -> None:
        if self._leads and self._saves > 1:
            shutil.rmtree(self._directory / str(self._saves - 1))
            sync_directory(self._directory)

    @property
    def _folder(self) -> Path:
        return self._directory / str(self._saves)


class TorchSave(_Peer):
    def save(self) -> None:
        self._saves += 1
        if self._leads:
            self._folder.mkdir()
            with open(self._folder / "state.pt", "wb", buffering=0) as file:
                torch.save(state_of(self._model, self._optimizer), file.name)
                os.fsync(file.fileno())
            sync_directory(self._folder)
        self._durable_at = time.monotonic()

    def check(self) -> None:
        if self._leads:
            assert_same(state_of(self._model, self._optimizer), torch.load(self._folder / "state.pt", mmap=True))


class AsyncThreads(_Peer):
    kind = AsyncCheckpointerType.THREAD
    staging: StagingOptions | None = None

    def __init__(self, model: nn.Module, optimizer: Optimizer, directory: str) -> None:
        super().__init__(model, optimizer, directory)
        # Its collectives run beside the loop's, so they need a group of their own.
        self._group: Any = dist.new_group(backend="gloo") if dist.is_initialized() else None
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        self._stager = DefaultStager(self.staging) if self.staging else None
        self._planner = DefaultSavePlanner(enable_plan_caching=True)

    def save(self) -> None:
        self._saves += 1
        self._durable_at = None
        upload: Any = async_save(
            state_of(self._model, self._optimizer),
            storage_writer=FileSystemWriter(self._folder),
            planner=self._planner,
            process_group=self._group,
            async_checkpointer_type=self.kind,
            async_stager=self._stager,
        )
        self._upload: Future[Any] = upload
        upload.add_done_callback(self._note_durable)

    def check(self) -> None:
        self._upload.result()
        state = state_of(self._model, self._optimizer)
        loaded = _blank(state)
        load(loaded, checkpoint_id=self._folder, process_group=self._group)
        assert_same(state, loaded)

    def _note_durable(self, upload: object) -> None:
        self._durable_at = time.monotonic()


class AsyncStager(AsyncThreads):
    staging = StagingOptions(False, False, False, False)


class AsyncProcesses(AsyncThreads):
    kind = AsyncCheckpointerType.PROCESS
    staging = StagingOptions(False, True, False, False)

    def __init__(self, model: nn.Module, optimizer: Optimizer, directory: str) -> None:
        os.environ["MASTER_ADDR"] = "127.0.0.1"
        for stream in (1, 2):  # Its process logs every save. Errors come back in the future.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        if not dist.is_initialized():
            dist.init_process_group("gloo", f"file://{directory}/rank", rank=0, world_size=1)
        super().__init__(model, optimizer, directory)


PEERS: dict[str, type[TorchSave | AsyncThreads]] = {
    "`torch.save`, fsync": TorchSave,
    "`async_save`, reused stager": AsyncStager,
    "`async_save`, threads": AsyncThreads,
    "`async_save`, processes": AsyncProcesses,
}
