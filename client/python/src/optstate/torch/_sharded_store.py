"""Keeps a loop's records as saves whose DTensors each rank writes and reads for itself."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.optim import Optimizer

from optstate import _extra
from optstate._client import Client
from optstate._fleet import any_node
from optstate._records import Checkpoint
from optstate._saves.saver import Policy
from optstate._saves.shards import ShardedSaver, get_ticket
from optstate._saves.staging import Place, Spec, Staging
from optstate._saves.streams import Stored, load
from optstate._saves.writer import Stage, log
from optstate.errors import Error, Unsupported
from optstate.torch._ranks import Ranks
from optstate.torch._recording.modules import unwrapped
from optstate.torch._recording.optimizers import innermost, parameters_of
from optstate.torch._saved_store import MOVED, Choose, SavedStore
from optstate.torch._store import Record
from optstate.torch._tensors import plain_name

_LAYOUTS = "#layouts"
"""A tensor of bytes that holds a Layout for each DTensor of a save."""

Layout = tuple[str, list[int | None] | None]
"""A parameter or buffer on whose mesh a tensor lies. Unless it is cut as that one is, also the dimension that each
axis of the mesh cuts."""


def open_sharded(
    client: Client | None, session: str, policy: Policy, ranks: Ranks, objects: Mapping[str, Any]
) -> tuple[ShardedSaver, "ShardedStore"]:
    anchors = _anchors_in(objects)
    for name, tensor in anchors.items():
        if tensor.device_mesh.size() != ranks.size:
            raise Unsupported(
                f"{name!r} lies on {tensor.device_mesh.size()} ranks, and the run has {ranks.size}. Give each "
                "stage of a pipeline a Run of its own, with distributed= its group, or use StorageWriter"
            )
    team = Ranks(False)
    if ranks.size > 1:  # Its collectives run beside the loop's, so they need a group of their own.
        members = dist.get_process_group_ranks(ranks._group or dist.group.WORLD)
        group: Any = dist.new_group(members, backend="gloo", use_local_synchronization=ranks._group is not None)
        team = Ranks(group)
    saver = ShardedSaver(client, session, policy, ranks, team)
    assert client
    return saver, ShardedStore(saver, client, ranks, anchors, policy.keep_best or {})


def _anchors_in(objects: Mapping[str, Any]) -> dict[str, DTensor]:
    """Returns the DTensors of some modules, by their names in a save, and any others that optimizers train."""
    tensors = {
        plain_name(key) if name == "model" else f"{name}/{plain_name(key)}": tensor
        for name, module in objects.items()
        if isinstance(module, nn.Module)
        for key, tensor in unwrapped(module).state_dict(keep_vars=True).items()
    }
    known = set(map(id, tensors.values()))
    for name, optimizer in ((name, each) for name, each in objects.items() if isinstance(each, Optimizer)):
        trained = enumerate(parameters_of(innermost(optimizer)))
        tensors |= {f"{name}/{index}": each for index, each in trained if id(each) not in known}
    return {name: tensor for name, tensor in tensors.items() if isinstance(tensor, DTensor)}


class ShardedStore(SavedStore):
    """The first rank keeps the plain tensors, as ever. Of a DTensor, each rank keeps the shard that it holds."""

    def __init__(
        self, saver: ShardedSaver, client: Client, ranks: Ranks, anchors: dict[str, DTensor], keep_best: Iterable[str]
    ) -> None:
        super().__init__(saver)
        self._own, self._connection, self._ranks = saver.own, client._connection, ranks
        self._anchors = anchors
        """The DTensors that the script has before it reads a save, and that show how it shards."""
        self._places: dict[Any, Place] = {}
        self._layouts: dict[str, Layout] = {}
        self._shards: dict[str, Tensor] = {}
        self._fsdp_parameters: list[Any] = []
        self._best_metrics = set(keep_best)
        self._is_postponed = self._is_behind = False
        self._plain: dict[str, Tensor] = {}
        """The layouts as the last save had them."""

    @contextmanager
    def attaching(self, objects: Mapping[str, Any]) -> Iterator[None]:
        parts = [part for each in objects.values() if isinstance(each, nn.Module) for part in each.modules()]
        states = [part._get_fsdp_state() for part in parts if isinstance(part, FSDPModule)]
        groups = [group for state in states for group in _parameter_groups(state)]
        self._fsdp_parameters += [parameter for group in groups for parameter in group.fsdp_params]
        with super().attaching(objects):
            yield

    def read_shards(self) -> Mapping[str, Tensor]:
        def describe() -> tuple[str, list[Spec], dict[str, Layout]]:
            ticket = get_ticket(self._connection, self.name)
            if ticket.position != self._stored.position:
                raise Error(f"another process saved to session {self.name!r} while this one was reading it")
            return ticket.ticket, [spec for spec in self._stored.specs if spec.name in self._layouts], self._layouts

        ticket, specs, layouts = self._ranks.lead(describe)
        cuts = {spec.name: self._cut(spec.name, spec.shape, layouts[spec.name]) for spec in specs}
        if self._ranks.rank:
            self._own.forget()
            self._stager.take_back(self._own.staging)
            own = [_shard_of(spec, self._place(cuts[spec.name])) for spec in specs]
            route = any_node(self._ranks.rank)
            load(self._connection, self.name, None, self._own.staging, lambda _: own, ticket=ticket, route=route)
            self._shards = self._stager.lend(self._own.staging) if own else {}
        local, self._shards = self._shards, {}
        tensors = {name: _joined(local[name], cut) for name, cut in cuts.items()}
        reads_best = self._ranks.lead(lambda: self._reads_best)
        moved = {name.removeprefix(MOVED): tensors.pop(name) for name in list(tensors) if name.startswith(MOVED)}
        return tensors if reads_best else tensors | moved

    def due(self) -> bool:
        is_due = super().due() or (self._is_postponed and not self._is_attaching)
        self._is_postponed = is_due and self._hides_gradients()
        return is_due and not self._is_postponed

    def write(self, record: Record) -> None:
        self._is_behind = self._hides_gradients()
        if not self._is_behind:
            self._is_postponed = False
            super().write(record)
        elif self._ranks.rank == 0:
            self._saver.log(record.iterations, record.metrics)
            log.warning("optstate: %s; session %r keeps its last save", _HIDDEN, self.name)

    def checkpoint(self, name: str, replace: bool) -> Checkpoint:
        if self._is_behind:
            raise Unsupported(f"{_HIDDEN}; make the checkpoint in an iteration that steps")
        return super().checkpoint(name, replace)

    def hold_for(self, numbers: Mapping[str, Any], is_best: bool) -> None:
        """Only the first rank knows whether numbers are the best, so the others hold their shards in any case."""
        if is_best or (self._ranks.rank and self._best_metrics & numbers.keys()):
            self.hold_evaluated()
            tensors = _anchors_in({str(index): module for index, module in enumerate(self._modules)}).values()
            trained = [each for each in tensors if each.requires_grad]
            self._evaluated += [(each, _local(each).to("cpu", copy=True)) for each in trained]

    def close(self) -> None:
        self._saver.wait()
        self._stager.take_back(self._own.staging)
        super().close()

    def _load(self, choose: Choose | None = None) -> tuple[Stored, dict[str, Tensor]]:
        listed = Staging()
        stored = load(self._connection, self.name, None, listed, lambda s: [x for x in s.specs if x.name == _LAYOUTS])
        self._layouts = _extra.decode(listed.bytes_of(0).tobytes()) if listed.specs else self._guess(stored.specs)
        listed.release()
        self._plain = {}

        def own_parts(now: Stored) -> list[Spec]:
            if now.content != stored.content:
                raise Error(f"another process saved to session {self.name!r} while this one was reading it")
            return [self._own_part(spec) for spec in now.specs if spec.name != _LAYOUTS]

        self._stored, tensors = super()._load(own_parts)
        self._shards = {name: tensors.pop(name) for name in self._layouts}
        return self._stored, tensors

    def _own_part(self, spec: Spec) -> Spec:
        layout = self._layouts.get(spec.name)
        return _shard_of(spec, self._place(self._cut(spec.name, spec.shape, layout))) if layout else spec

    def _guess(self, specs: Sequence[Spec]) -> dict[str, Layout]:
        """Cuts the tensors of a save that was not sharded as the parameters that they are named after."""
        named = ((spec, self._namesake(spec.name)) for spec in specs)
        return {spec.name: (name, None) for spec, name in named if name and self._anchors[name].shape == spec.shape}

    def _namesake(self, name: str) -> str | None:
        """Returns the longest name of an anchor within a tensor's, as in "optimizer/state.fc.weight.exp_avg"."""
        if name in self._anchors:
            return name
        breaks = [match.start() for match in re.finditer(r"[./]", name)]
        runs = (name[start + 1 : end] for start in (-1, *breaks) for end in (*breaks, len(name)))
        return max((run for run in runs if run in self._anchors), key=len, default=None)

    def _layout(self, name: str, tensor: DTensor) -> Layout:
        known = self._layouts.get(name)
        if known and known[0] in self._anchors and _cut_alike(self._anchors[known[0]], tensor):
            return known[0], None
        if any(each.is_partial() for each in tensor.placements):
            raise Unsupported(f"tensor {name!r} is a partial sum over the ranks; redistribute it before it is saved")
        candidates = [each for each in (self._namesake(name), *self._anchors) if each]
        for anchor in (each for each in candidates if _cut_alike(self._anchors[each], tensor)):
            return anchor, None
        is_simple = all(type(each) in (Shard, Replicate) for each in tensor.placements)
        for anchor in (each for each in candidates if self._anchors[each].device_mesh == tensor.device_mesh):
            if is_simple:
                return anchor, [getattr(each, "dim", None) for each in tensor.placements]
        raise Unsupported(
            f"tensor {name!r} is sharded unlike any parameter that Run was made with; give Run its module"
        )

    def _cut(self, name: str, shape: Sequence[int], layout: Layout) -> DTensorSpec:
        """Returns how this script shards a stored tensor. One that it has no mesh for is whole on every rank."""
        anchor, dimensions = self._anchors.get(layout[0]), layout[1]
        mesh = (anchor if anchor is not None else next(iter(self._anchors.values()))).device_mesh
        placements: Sequence[Any] = [Replicate()] * mesh.ndim
        if anchor is not None and dimensions is None and anchor.dim() == len(shape):
            placements = anchor.placements
        elif dimensions and len(dimensions) == mesh.ndim:
            placements = [Replicate() if each is None else Shard(each) for each in dimensions]
        strides = torch.empty(tuple(shape), device="meta").stride()
        return DTensorSpec(mesh, tuple(placements), TensorMeta(torch.Size(shape), strides, torch.uint8))

    def _place(self, cut: DTensorSpec) -> Place:
        """Returns this rank's block of a tensor, as the distributed checkpoint plans it."""
        key = cut.mesh, cut.placements, cut.shape
        if key not in self._places:
            (chunk,) = _joined(torch.empty(0), cut).__create_chunk_list__()
            self._places[key] = Place(tuple(cut.shape), tuple(chunk.offsets), tuple(chunk.sizes))
        return self._places[key]

    def _stage(self, tensors: Mapping[str, Tensor], optimizers: Sequence[Optimizer]) -> Stage:
        """No copy hides behind the next iteration, since the ranks would have to agree on dropping it."""
        leads = self._ranks.rank == 0

        def stage(staging: Staging) -> Any:
            own: dict[str, Tensor] = {}
            places, layouts = {}, {}
            for name, tensor in tensors.items():
                if not isinstance(tensor, DTensor):
                    own |= {name: tensor} if leads else {}
                    continue
                layouts[name] = self._layout(name, tensor) if leads else None
                if _is_first_replica(tensor) and (leads or _local(tensor).numel()):
                    own[name], places[name] = _local(tensor), self._place(tensor._spec)
            if leads and (layouts != self._layouts or not self._plain):
                encoded = _extra.encode(layouts, "the layout of the shards")
                self._plain = {_LAYOUTS: torch.frombuffer(bytearray(encoded), dtype=torch.uint8)}
                self._layouts = {name: layout for name, layout in layouts.items() if layout}
            return self._stager.stage(staging, own | self._plain, (), places)

        return stage

    def _with_evaluated(self, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        if not self._best_metrics:
            return tensors
        held = {id(live): copy for live, copy in self._evaluated if isinstance(live, DTensor)}
        has_moved = any(
            not torch.equal(_local(live).cpu(), copy) for live, copy in self._evaluated if isinstance(live, DTensor)
        )
        is_best = self._ranks.rank == 0 and bool(self._evaluated)
        self._evaluated = [(live, copy) for live, copy in self._evaluated if not isinstance(live, DTensor)]
        flags = self._ranks.highest([is_best, has_moved, not held])
        tensors = super()._with_evaluated(tensors)
        if not (flags[0] and flags[1]):
            return tensors
        if flags[2]:
            raise Unsupported(
                "the weights moved after a new best was logged, and only the ranks that logged it kept the shards "
                "that were evaluated; log the numbers of keep_best on every rank"
            )
        moved = {name: each for name, each in tensors.items() if id(each) in held and isinstance(each, DTensor)}
        evaluated = {name: _joined(held[id(each)], each._spec) for name, each in moved.items()}
        return {**tensors, **evaluated, **{MOVED + name: each for name, each in moved.items()}}

    def _hides_gradients(self) -> bool:
        hidden = any(
            getattr(parameter, "unsharded_accumulated_grad", None) is not None
            or getattr(getattr(parameter, "_unsharded_param", None), "grad", None) is not None
            for parameter in self._fsdp_parameters
        )
        return bool(self._fsdp_parameters) and bool(self._ranks.highest([hidden])[0])


_HIDDEN = "FSDP holds gradients that it has yet to reduce, which no save can reach"


def _parameter_groups(state: Any) -> list[Any]:
    """Earlier releases of PyTorch have at most one."""
    groups = getattr(state, "_fsdp_param_groups", None)
    return [group for group in (groups if groups is not None else [state._fsdp_param_group]) if group]


def _local(tensor: DTensor) -> Tensor:
    return tensor._local_tensor.detach()


def _joined(local: Tensor, cut: DTensorSpec) -> DTensor:
    """Unlike `from_local`, leaves the shard on its device."""
    assert cut.tensor_meta
    meta = TensorMeta(cut.shape, cut.tensor_meta.stride, local.dtype)
    return DTensor(local, replace(cut, tensor_meta=meta), requires_grad=False)


def _shard_of(spec: Spec, place: Place) -> Spec:
    return Spec.of(spec.name, spec.dtype, place.sizes)._replace(place=place)


def _cut_alike(first: DTensor, second: DTensor) -> bool:
    return (first.shape, first.placements, first.device_mesh) == (second.shape, second.placements, second.device_mesh)


def _is_first_replica(tensor: DTensor) -> bool:
    coordinate = tensor.device_mesh.get_coordinate() or ()
    return not any(at and each.is_replicate() for at, each in zip(coordinate, tensor.placements, strict=False))
