"""A session as the storage of torch.distributed.checkpoint, which does the planning and the resharding."""

import io
import os
import re
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from threading import Lock
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.distributed.checkpoint import storage
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner, ReadItem, SavePlan, SavePlanner
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from optstate import _extra
from optstate._client import Client
from optstate._connection import Connection, Writer
from optstate._fleet import any_node
from optstate._saves.shards import Contributor, get_ticket
from optstate._saves.staging import Place, Spec, Staging
from optstate._saves.streams import Notes, Stored, load
from optstate._saves.writer import create
from optstate._state import write_point
from optstate.errors import Error, InvalidArgument, Unsupported, blame
from optstate.torch._staging import Stager, dtype_and_shape, spec_of, view
from optstate.v1 import session_pb2

_BYTES = "#bytes"
"""Ends the name of a value that is not a tensor, which the planner has turned into bytes."""
_PLANNER = "#planner"
"""A tensor of bytes that holds what the planner needs to rebuild the nested dict."""
_NUMBERED = re.compile(r"(?:(?:step|checkpoint|iter)[-_]?)?(\d+)")
_READ_BYTES = 256 << 20
_MODULES_ROOM = 900 << 10


def _point(checkpoint_id: "str | os.PathLike[str] | None") -> tuple[int | None, str | None]:
    """Returns the step or the checkpoint that the last element of an id stands for."""
    name = os.path.basename(os.fspath(checkpoint_id or "").rstrip("/"))
    numbered = _NUMBERED.fullmatch(name)
    return (int(numbered[1]), None) if numbered else (None, name or None)


class _Endpoint:
    """A client that survives the trip to the process of `async_save`."""

    _reconnected: ClassVar[dict[str, Connection]] = {}

    def __init__(self, client: Client) -> None:
        if not isinstance(client, Client):
            raise InvalidArgument(f"client is {client!r}; every rank needs optstate.local() or optstate.connect()")
        self.connection = client._connection

    def __getstate__(self) -> Any:
        return self.connection.recipe()

    def __setstate__(self, recipe: Any) -> None:
        if recipe[0] not in self._reconnected:
            self._reconnected[recipe[0]] = Connection(*recipe)
        self.connection = self._reconnected[recipe[0]]


class _Channel:
    """What a process keeps from one save of a session to the next, since scripts make a new writer for each."""

    _of: ClassVar["weakref.WeakKeyDictionary[Connection, dict[str, _Channel]]"] = weakref.WeakKeyDictionary()

    def __init__(self, connection: Connection, session: str, rank: int) -> None:
        self.lock, self.staging, self.stager = Lock(), Staging(), Stager()
        self.contributor = Contributor(weakref.proxy(connection), session, Writer(), rank)

    @classmethod
    def of(cls, connection: Connection, session: str, rank: int) -> "_Channel":
        channels = cls._of.setdefault(connection, {})
        if session not in channels:
            channels[session] = cls(connection, session, rank)
        return channels[session]


class StorageWriter(storage.StorageWriter):
    """Makes `torch.distributed.checkpoint.save` or `async_save` a save of a session, which it creates if need be.

    Each rank writes its own shards, and the save counts only once all have.

    Args:
        client: From `optstate.local` or `optstate.connect`, on every rank.
        session: The session's name.
        step: The save's step number, which may not be below the session's. By default it is the number in a
            `checkpoint_id` such as "step-100", or else the next. Any other `checkpoint_id` names a checkpoint.
        metrics: Numbers to record with the save. Those of the coordinator count.
        settings: keep_bytes, keep_snapshots, keep_every and keep_best, for a session that is new.
    """

    def __init__(
        self,
        client: Client,
        session: str,
        *,
        step: int | None = None,
        metrics: Mapping[str, float] | None = None,
        **settings: Any,
    ) -> None:
        for name in (name for name in settings if not name.startswith("keep_")):
            raise InvalidArgument(f"StorageWriter has no option {name!r}")
        with blame("step and metrics"):
            self._step = None if step is None else session_pb2.Position(step=step).step
            self._metrics = {name: float(value) for name, value in (metrics or {}).items()}
        self._endpoint, self._session, self._settings = _Endpoint(client), session, settings
        self._named: tuple[int | None, str | None] = (None, None)
        self._rank = 0

    def reset(self, checkpoint_id: "str | os.PathLike[str] | None" = None) -> None:
        self._named = _point(checkpoint_id)

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True):
            raise Unsupported("a save commits all ranks' shards at once, which needs use_collectives=True")
        self._rank = kwargs.get("rank", 0)
        if is_coordinator:
            create(self._endpoint.connection, self._session, Writer(), True, self._settings)

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        return plans

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        # Each rank asks for the ticket itself, since a planner that caches would bring back an old plan's.
        connection = self._endpoint.connection
        self._ticket = get_ticket(connection, self._session)
        specs, tensors = [], []
        for item in plan.items:
            data = planner.resolve_data(item)
            tensor = _as_bytes(data.getvalue()) if isinstance(data, io.BytesIO) else data.detach()
            spec = spec_of(item.index.fqn + (_BYTES if item.tensor_data is None else ""), tensor)
            if (described := item.tensor_data) and described.chunk.sizes != described.size:
                chunk = described.chunk
                spec = spec._replace(place=Place(tuple(described.size), tuple(chunk.offsets), tuple(chunk.sizes)))
            specs.append(spec)
            tensors.append(tensor)
        channel = _Channel.of(connection, self._session, self._rank)
        with channel.lock:
            copied = channel.stager.copy(channel.staging, specs, tensors, ())
            if copied:
                copied()
            contribution = channel.contributor.contribute(self._ticket.ticket, channel.staging)
        # The first result names the contribution for all.
        results = [WriteResult(item.index, spec.size, None) for item, spec in zip(plan.items, specs, strict=True)]
        results[:1] = [replace(first, storage_data=contribution) for first in results[:1]]
        return _done(results)

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        after, (step, checkpoint) = self._ticket.position, self._named
        step = next(each for each in (self._step, step, after.step + 1) if each is not None)
        notes = Notes(step, _extra.encode({"modules": _modules(metadata)}))
        notes.metrics = {name: {step: value} for name, value in self._metrics.items()}
        notes.checkpoints = {checkpoint: True} if checkpoint else {}
        planner = Staging()
        encoded = _as_bytes(_extra.encode(metadata.planner_data, "the planner's data"))
        Stager().stage(planner, {_PLANNER: encoded}, ())
        contributions = [of_rank[0].storage_data for of_rank in results if of_rank]
        channel = _Channel.of(self._endpoint.connection, self._session, self._rank)
        with channel.lock:
            channel.contributor.commit(self._ticket.ticket, after, contributions, notes, planner)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: "str | os.PathLike[str]") -> bool:
        return False  # An id alone names no server.


class StorageReader(storage.StorageReader):
    """Lets `torch.distributed.checkpoint.load` read a save of a session, on any number of ranks.

    Args:
        client: From `optstate.local` or `optstate.connect`, on every rank.
        session: The session's name.
        step: A kept step to read. By default it is what a `checkpoint_id` stands for, or else the last save.
        checkpoint: A checkpoint to read instead.
    """

    def __init__(self, client: Client, session: str, *, step: int | None = None, checkpoint: str | None = None) -> None:
        self._endpoint, self._session = _Endpoint(client), session
        self._given = self._at = self._write_point(step, checkpoint)
        self._rank = 0

    def reset(self, checkpoint_id: "str | os.PathLike[str] | None" = None) -> None:
        self._at = self._given or self._write_point(*_point(checkpoint_id))

    def read_metadata(self) -> Metadata:
        connection = self._endpoint.connection
        self._ticket = "" if self._at else get_ticket(connection, self._session).ticket
        staging = Staging()
        self._stored = load(
            connection,
            self._session,
            self._at,
            staging,
            lambda stored: [spec for spec in stored.specs if spec.name == _PLANNER],
            ticket=self._ticket,
        )
        planner_data = _extra.decode(staging.bytes_of(0).tobytes()) if staging.specs else None
        staging.release()
        described: dict[str, Any] = {}
        for spec in self._stored.specs:
            if spec.name.endswith(_BYTES):
                described[spec.name.removesuffix(_BYTES)] = BytesStorageMetadata()
            elif spec.name != _PLANNER:  # As one chunk, since the server reads any block of it.
                dtype, shape = dtype_and_shape(spec)
                whole = ChunkStorageMetadata(torch.Size([0] * len(shape)), torch.Size(shape))
                described[spec.name] = TensorStorageMetadata(TensorProperties(dtype), torch.Size(shape), [whole])
        return Metadata(described, planner_data)

    def set_up_storage_reader(self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        self._rank = kwargs.get("rank", 0)

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return replace(plan, storage_data=self._stored.content)

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        if len({plan.storage_data for plan in plans}) > 1:
            raise self._overtaken()
        return plans

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        stored = {spec.name: spec for spec in self._stored.specs}
        staging = Staging()
        for batch in _batches([(item, _wanted(item, stored)) for item in plan.items]):
            specs = [spec for _, spec in batch]

            def choose(now: Stored, specs: Sequence[Spec] = specs) -> Sequence[Spec]:
                if now.content != self._stored.content:
                    raise self._overtaken()
                return specs

            route = any_node(self._rank) if self._ticket else None
            load(self._endpoint.connection, self._session, self._at, staging, choose, ticket=self._ticket, route=route)
            for index, (item, spec) in enumerate(batch):
                if item.type == LoadItemType.BYTE_IO:
                    planner.load_bytes(item, io.BytesIO(staging.bytes_of(index).tobytes()))
                else:
                    target = planner.resolve_tensor(item).detach()
                    planner.commit_tensor(item, target.copy_(view(staging.bytes_of(index), spec)))
        staging.release()
        return _done(None)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: "str | os.PathLike[str]") -> bool:
        return False

    @staticmethod
    def _write_point(step: int | None, checkpoint: str | None) -> session_pb2.Point | None:
        return None if step is None and checkpoint is None else write_point(step, checkpoint)

    def _overtaken(self) -> Error:
        return Error(f"session {self._session!r} got another save while the ranks were reading it; load it again")


def _wanted(item: ReadItem, stored: Mapping[str, Spec]) -> Spec:
    if item.type == LoadItemType.BYTE_IO:
        return stored[item.storage_index.fqn + _BYTES]
    spec = stored[item.storage_index.fqn]
    if tuple(item.lengths) == dtype_and_shape(spec)[1]:
        return spec
    place = Place(spec.shape, tuple(item.storage_offsets), tuple(item.lengths))
    return Spec.of(spec.name, spec.dtype, place.sizes)._replace(place=place)


def _batches(reads: Sequence[tuple[ReadItem, Spec]]) -> Iterator[list[tuple[ReadItem, Spec]]]:
    """Bounds the memory that a load takes beside the script's tensors."""
    batch: list[tuple[ReadItem, Spec]] = []
    size = 0
    for item, spec in reads:
        if batch and size + spec.size > _READ_BYTES:
            yield batch
            batch, size = [], 0
        batch.append((item, spec))
        size += spec.size
    if batch:
        yield batch


def _modules(metadata: Metadata) -> dict[str, dict[str, str]]:
    """Returns, for `optstate export --weights`, the entries of the state that are flat dicts of tensors."""
    paths = metadata.planner_data if isinstance(metadata.planner_data, dict) else {}
    modules: dict[str, dict[str, str]] = {}
    others = set()
    for name, path in paths.items():
        is_tensor = isinstance(metadata.state_dict_metadata.get(name), TensorStorageMetadata)
        if isinstance(path, tuple) and len(path) == 2 and is_tensor:
            modules.setdefault(str(path[0]), {})[str(path[1])] = name
        elif isinstance(path, tuple) and path:
            others.add(str(path[0]))
    modules = {module: keys for module, keys in modules.items() if module not in others}
    size = sum(2 * len(name) + 8 for keys in modules.values() for name in keys.values())
    return modules if size <= _MODULES_ROOM else {}


def _as_bytes(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8) if data else torch.empty(0, dtype=torch.uint8)


def _done(value: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(value)
    return future
