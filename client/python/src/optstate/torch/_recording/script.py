"""The objects of a script whose state is recorded: those that it attaches, and those that they lead to."""

import gc
import weakref
import zlib
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from optstate.errors import InvalidArgument, ResumeMismatch, Unsupported
from optstate.torch._recording import objects
from optstate.torch._recording.discovery import Census
from optstate.torch._recording.keeper import Keeper, Stored, Terms
from optstate.torch._recording.loaders import KeptLoader, is_stateful
from optstate.torch._recording.modules import KeptModule, unwrapped
from optstate.torch._recording.objects import KeptContainer, KeptObject, Tally
from optstate.torch._recording.optimizers import (
    OWN,
    KeptOptimizer,
    KeptWrapper,
    inner_optimizers,
    innermost,
    parameters_of,
)
from optstate.torch._recording.packing import Packer, Unpacker
from optstate.torch._recording.randomness import GENERATORS
from optstate.torch._recording.schedules import KeptSchedule, parts_of, scheduler_in

K = TypeVar("K", bound=Keeper)

_FOUND_SCALER = "found GradScaler"


class Script:
    def __init__(self) -> None:
        self.keepers: dict[str, Keeper] = {}
        self.optimizers: list[KeptOptimizer] = []
        self.exclude: list[str] = []
        self.has_begun = False
        """Its loop has, so what is added now is late."""
        self._generators: dict[str, Any] = {}
        self._counted: dict[str, dict[Any, Any]] = {}
        self._scalers: list[weakref.ref[Any]] = []
        self._unused_scalers: list[weakref.ref[Any]] = []
        self._passing: set[str] = set()
        """The names of found optimizers that the script makes again and again, around parameters of their own."""
        self._replaced: set[str] = set()

    def of_kind(self, kind: type[K]) -> list[K]:
        return [keeper for keeper in self.keepers.values() if isinstance(keeper, kind) and keeper.target is not None]

    def begin(self) -> None:
        if not self.has_begun:
            self.has_begun = True
            self.may_have_grown()
            for module in self.of_kind(KeptModule):
                module.seal()
            for keeper in self.optimizers:
                keeper.groups_before_loop = len(getattr(keeper.target, "param_groups", ()))

    def keeper_of(self, target: Any) -> Keeper | None:
        return next((keeper for keeper in self.keepers.values() if keeper.target is target), None)

    def generators(self) -> dict[str, Any]:
        found = dict(self._generators)
        for module in self.of_kind(KeptModule):
            found |= module.generators
        return found

    def devices(self) -> list[torch.device]:
        """Returns the accelerators that the script's tensors are on, in an order that a rerun repeats."""
        tensors = [
            parameter for keeper in self.optimizers if keeper.target for parameter in parameters_of(keeper.target)
        ]
        tensors += [parameter for keeper in self.of_kind(KeptModule) for parameter in keeper.target.parameters()]
        found = dict.fromkeys(tensor.device for tensor in tensors if not tensor.is_cpu and not tensor.is_meta)
        if not found and torch.cuda.is_initialized():
            return [torch.device("cuda", torch.cuda.current_device())]
        return list(found)

    def attach(self, targets: Mapping[str, Any]) -> None:
        # A scheduler comes after its optimizer, which it would otherwise bring under another name.
        for name, target in sorted(_members(targets), key=lambda pair: scheduler_in(pair[1]) is not None):
            if isinstance(target, GENERATORS):
                self._generators[name] = target
            elif isinstance(target, nn.Module):
                self._attach_module(name, target)
            elif (scheduler := scheduler_in(target)) is not None:
                self._add_schedule(name, scheduler, attached=True)
            elif _is_optimizer(target):
                self._add_optimizer(name, target, attached=True)
            else:
                self._attach_object(name, target)

    def forget(self, keeper: Keeper) -> None:
        del self.keepers[keeper.name]
        self._counted.pop(keeper.name, None)
        self.optimizers = self.of_kind(KeptOptimizer)
        for optimizer in self.optimizers:
            optimizer.settings.schedules = [other for other in optimizer.settings.schedules if other is not keeper]

    def discover(self, census: Census, wanted: Mapping[str, Stored]) -> None:
        """Adds what the known objects lead to. `wanted` is a record, whose found objects are looked for too."""
        for keeper in [keeper for keeper in self.optimizers if keeper.attached]:
            self._find_modules(keeper, census)
        known = {id(parameter) for module in self.of_kind(KeptModule) for parameter in module.target.parameters()}
        plain = [found for found in census.optimizers if _is_plain_optimizer(found) and not self.keeper_of(found)]
        for optimizer in plain:
            if any(id(parameter) in known for parameter in parameters_of(optimizer)) and not _is_ours(optimizer):
                self.adopt(optimizer, census)
        for name in [name for name, stored in wanted.items() if stored.get("found") == "optimizer"]:
            fresh = [found for found in plain if _is_unused(found) and self._found_name(found) == name]
            if name not in self.keepers and len(fresh) == 1:
                self.adopt(fresh[0], census)
        self._find_companions(census)
        self._scalers = [weakref.ref(scaler) for scaler in census.scalers if scaler.is_enabled()]
        self._unused_scalers = [weakref.ref(s) for s in census.scalers if s.is_enabled() and s._scale is None]
        if _FOUND_SCALER in wanted and _FOUND_SCALER not in self.keepers:
            unused = [s for s in census.scalers if s.is_enabled() and s._scale is None and not self.keeper_of(s)]
            if len(unused) == 1:
                self._add(KeptObject(_FOUND_SCALER, unused[0]), attached=False)

    def adopt(self, optimizer: Any, census: Census | None = None) -> KeptOptimizer | None:
        """Keeps an optimizer that was not attached. Returns None for one that lasts too briefly to matter."""
        name = self._found_name(optimizer)
        earlier = self.keepers.get(name)
        known = {id(parameter) for module in self.of_kind(KeptModule) for parameter in module.target.parameters()}
        has_strangers = any(id(parameter) not in known for parameter in parameters_of(optimizer))
        if earlier and has_strangers:
            if earlier.target is not None and earlier.required:
                raise Unsupported(
                    f"two {type(optimizer).__name__} optimizers of one shape step in the loop; attach them"
                )
            self._passing.add(name)
            self.forget(earlier)
        if name in self._passing:
            return None
        self._add_optimizer(name, optimizer, attached=False)
        keeper = self.keepers[name]
        assert isinstance(keeper, KeptOptimizer)
        keeper.required = False
        if census is None:  # It has stepped, so it was made before the loop unless this is its second coming.
            census = Census.take() if has_strangers or "initial_lr" in optimizer.param_groups[0] else Census()
            self._find_companions(census)
        self._find_modules(keeper, census)
        return keeper

    def note_scaler(self, optimizer: Any) -> None:
        """Keeps the GradScaler that is stepping an optimizer."""
        for scaler in [scaler for reference in self._scalers if (scaler := reference()) is not None]:
            if id(optimizer) in scaler._per_optimizer_states and not self.keeper_of(scaler):
                self._add(KeptObject(_FOUND_SCALER, scaler), attached=False)

    def may_have_grown(self) -> bool:
        """Reports whether a scheduler or a wrapper may have been made since the last search."""
        return any([keeper.has_new_holder() for keeper in self.of_kind(KeptOptimizer)])  # noqa: C419

    def tally(self) -> Tally:
        """Returns the numbers in the script's own objects, on which it may base a decision to stop."""
        tally: Tally = {}
        for name, values in self._counted.items():
            objects.count(values, (name,), tally)
        return tally

    def turn_back(self, tally: Tally) -> None:
        for name, values in self._counted.items():
            objects.turn_back(values, (name,), tally)

    def capture(self, packer: Packer) -> dict[str, Stored]:
        for scaler in [reference() for reference in self._unused_scalers]:  # It may have skipped every step so far.
            if scaler is not None and scaler._scale is not None and not self.keeper_of(scaler):
                self._add(KeptObject(_FOUND_SCALER, scaler), attached=False)
        for keeper in [keeper for keeper in self.keepers.values() if keeper.target is None]:
            self.forget(keeper)
        captured = {keeper.name: keeper.capture(packer) for keeper in self.of_kind(KeptModule)}
        for keeper in self._in_order():
            if isinstance(keeper, KeptModule):
                keeper.capture_rest(captured[keeper.name], packer)
            else:
                captured[keeper.name] = keeper.capture(packer)
            stored = captured[keeper.name]
            is_empty = type(keeper) is KeptWrapper and not any(stored.values())
            stored["required"] = keeper.required and not is_empty and keeper.name not in self._replaced
            stored["late"] = keeper.late
            if not keeper.attached:
                stored["found"] = "optimizer" if isinstance(keeper, KeptOptimizer) else "other"
        return captured

    def missing(self, record: Mapping[str, Stored]) -> list[str]:
        """Returns the names of the recorded objects that the script has yet to show."""
        return [
            name
            for name, stored in record.items()
            if name not in self.keepers
            and stored.get("required")
            and not any(fnmatchcase(name, pattern) for pattern in self.exclude)
        ]

    def compare(self, record: Mapping[str, Stored], terms: Terms, *, arrived: bool) -> bool:
        """Refuses a script that declares something else. Returns whether it does, under an override."""
        return any([keeper.compare(stored, terms) for keeper, stored in self._pairs(record, arrived=arrived)])  # noqa: C419

    def check(self, record: Mapping[str, Stored], unpacker: Unpacker, terms: Terms, iterations: int) -> None:
        for name in self.missing(record)[:1]:
            if "found" in record[name]:
                raise ResumeMismatch(
                    f"session {terms.session!r} kept the state of the {name.removeprefix('found ')}, which was not "
                    "attached and cannot be found again. Make it before the loop, as the only one of its kind, or "
                    f"drop its state with attach(exclude=[{name!r}])"
                )
            raise ResumeMismatch(
                f"session {terms.session!r} recorded {name!r}, which this script has not attached. Attach it before "
                f"the loop, or drop its state with exclude=[{name!r}]"
            )
        for schedule in self.of_kind(KeptSchedule):
            if iterations and not schedule.attached and schedule.name not in record and not schedule.late:
                raise unrecorded_scheduler(iterations)
        for keeper, stored in self._pairs(record, arrived=True):
            keeper.check(stored, unpacker, terms)

    def restore(
        self,
        record: Mapping[str, Stored],
        unpacker: Unpacker,
        *,
        arrived: bool,
        groups: Mapping[str, int] | None = None,
        only: set[str] | None = None,
    ) -> set[str]:
        """Puts back all that fits, or only the objects of some names. Returns the names of those that it has.

        Args:
            arrived: The loop is where the record was made, so what the script attaches or adds on the way is there.
            groups: How many groups to give each optimizer, if the script is not to add them itself.
        """
        pairs = list(self._pairs(record, arrived=arrived))
        names = {keeper.name for keeper, _ in pairs if only is None or keeper.name in only}
        for keeper, stored in pairs:
            if isinstance(keeper, KeptModule):
                (keeper.restore if keeper.name in names else keeper.claim)(stored, unpacker)
        regrouped = set()
        for keeper, stored in pairs:
            if isinstance(keeper, KeptOptimizer):
                keeper.claim_parameters(stored, unpacker, writes=keeper.name in names)
                if groups is not None:
                    keeper.regroup(stored, unpacker, groups.get(keeper.name))
                if keeper.restored_groups < len(keeper.target.param_groups) and keeper.name not in names:
                    regrouped.add(keeper.name)
        for keeper, stored in pairs:
            if keeper.name in regrouped and isinstance(keeper, KeptOptimizer):
                keeper.restore_new_groups(stored, unpacker)
            elif keeper.name not in names:
                continue
            elif isinstance(keeper, KeptModule):
                keeper.restore_rest(stored, unpacker)
            elif arrived or not self._awaits_scheduler(keeper, record):
                keeper.restore(stored, unpacker)
            else:
                names.remove(keeper.name)
        return names

    def _awaits_scheduler(self, keeper: Keeper, record: Mapping[str, Stored]) -> bool:
        """A scheduler's constructor must see the rate that the script declared, and not the current one."""
        missing = [stored for name, stored in record.items() if name not in self.keepers and not stored.get("late")]
        if keeper.name == OWN and "declared" not in record[OWN]:  # Release 0.1.0 did not say whose a scheduler is.
            return any(isinstance(stored["state"], dict) and "_last_lr" in stored["state"] for stored in missing)
        return any(stored.get("optimizer") == keeper.name for stored in missing)

    def _pairs(self, record: Mapping[str, Stored], *, arrived: bool) -> Iterator[tuple[Keeper, Stored]]:
        for keeper in self._in_order():
            stored = record.get(keeper.name)
            if stored is not None and keeper.target is not None and (arrived or keeper.late or not stored.get("late")):
                yield keeper, stored

    def _in_order(self) -> list[Keeper]:
        return sorted(self.keepers.values(), key=lambda keeper: keeper.order)

    def _add(self, keeper: Keeper, *, attached: bool) -> None:
        if (earlier := self.keepers.get(keeper.name)) is not None:
            if earlier.late and self.has_begun:  # The script makes it anew each time round.
                self._replaced.add(keeper.name)
            self.forget(earlier)
        keeper.attached, keeper.late = attached, self.has_begun
        if keeper.name == OWN or not (attached or isinstance(keeper, KeptModule)):
            keeper.hold_weakly()
        self.keepers[keeper.name] = keeper
        self.optimizers = self.of_kind(KeptOptimizer)

    def _is_new(self, name: str, target: Any, *, attached: bool) -> bool:
        """Attaching an object that was found gives it its name. Otherwise the first name stays."""
        known = self.keeper_of(target)
        if known and attached and not known.attached:
            self.forget(known)
            return True
        return known is None

    def _attach_module(self, name: str, module: nn.Module) -> None:
        for keeper in self.of_kind(KeptModule):
            if unwrapped(keeper.target) is unwrapped(module) and keeper.name == name:
                keeper.attached = True
                return
            if not keeper.attached and unwrapped(keeper.target) is unwrapped(module):
                self.forget(keeper)
        self._add(KeptModule(name, module, self.exclude), attached=True)

    def _attach_object(self, name: str, target: Any) -> None:
        is_container = isinstance(target, dict | Tensor) or type(target) in (list, np.ndarray)
        if not is_container and not (hasattr(target, "state_dict") and hasattr(target, "load_state_dict")):
            raise InvalidArgument(
                f"cannot attach {name}, a {type(target).__name__}: give a module, an optimizer, a dict, a list, a "
                "tensor, a random generator, or an object with state_dict and load_state_dict. Put a number in a dict; "
                f"for the attributes of an object, give vars({name})"
            )
        if not self._is_new(name, target, attached=True):
            return
        if is_container:
            self._add(KeptContainer(name, target), attached=True)
            self._counted[name] = target if isinstance(target, dict) else {"items": target}
        elif is_stateful(target):
            self._add(KeptLoader(name, target), attached=True)
        else:
            self._add(KeptObject(name, target), attached=True)
            if not isinstance(target, torch.amp.GradScaler):
                self._counted[name] = getattr(target, "__dict__", {})

    def _add_optimizer(self, name: str, optimizer: Any, *, attached: bool) -> None:
        inner = inner_optimizers(optimizer)
        if self._is_new(name, optimizer, attached=attached):
            if name != OWN and _is_ours(optimizer) and not inner and optimizer._engine.resumes:
                raise two_sessions()
            keeper = KeptWrapper(name, optimizer) if inner else KeptOptimizer(name, optimizer, attached=attached)
            self._add(keeper, attached=attached)
        for key, wrapped in inner:
            self._add_optimizer(f"{name}.{key}", wrapped, attached=attached)

    def _add_schedule(self, name: str, scheduler: Any, *, attached: bool) -> None:
        if not self._is_new(name, scheduler, attached=attached):
            return
        optimizer = innermost(scheduler.optimizer)
        if not self.keeper_of(optimizer):
            self._add_optimizer(f"{name}.optimizer", scheduler.optimizer, attached=attached)
        owner = self.keeper_of(optimizer)
        keeper = KeptSchedule(name, scheduler)
        self._add(keeper, attached=attached)
        if isinstance(owner, KeptOptimizer):
            keeper.optimizer = owner.name
            owner.settings.add_schedule(keeper)

    def _find_modules(self, keeper: KeptOptimizer, census: Census) -> None:
        known = {id(parameter) for module in self.of_kind(KeptModule) for parameter in module.target.parameters()}
        strangers = [parameter for parameter in parameters_of(keeper.target) if id(parameter) not in known]
        for index, module in enumerate(census.owners(strangers) if strangers else ()):
            is_first = keeper.attached and "model" not in self.keepers
            name = "model" if is_first else f"found module {index} of {keeper.name.removeprefix('found ')}"
            self._add(KeptModule(name, module, self.exclude), attached=False)
            if not keeper.attached:
                self.keepers[name].required = False
                self.keepers[name].hold_weakly()

    def _find_companions(self, census: Census) -> None:
        """Adds the wrappers and schedulers of the known optimizers."""
        for found in [*census.optimizers, *census.schedulers]:
            if (
                self.keeper_of(found)
                or not hasattr(found, "__dict__")
                or scheduler_in(found)
                or "_replica" in vars(found)
            ):
                continue
            owner = self.keeper_of(innermost(found)) if inner_optimizers(found) else None
            if owner:
                self._add(KeptWrapper(f"found {type(found).__name__} around {owner.name}", found), attached=False)
        schedulers = [found for found in census.schedulers if scheduler_in(found) is found]
        known = [keeper.target for keeper in self.of_kind(KeptSchedule)]
        parts = {id(part) for scheduler in (*schedulers, *known) for part in list(parts_of(scheduler))[1:]}
        for scheduler in schedulers:
            owner = self.keeper_of(innermost(scheduler.optimizer))
            if owner and id(scheduler) not in parts and not self.keeper_of(scheduler):
                name = f"found {type(scheduler).__name__} of {owner.name.removeprefix('found ')}"
                if name in self.keepers and self.keepers[name].target is not None and not self.has_begun:
                    raise Unsupported(f"an optimizer has two {type(scheduler).__name__} schedulers; attach them")
                self._add_schedule(name, scheduler, attached=False)

    def _found_name(self, optimizer: Any) -> str:
        modules = [module for module in self.of_kind(KeptModule) if module.required]
        keys = {id(tensor): module.tensor_name(key) for module in modules for key, tensor in module.tensors().items()}
        described = [
            keys.get(id(parameter)) or nn.parameter.is_lazy(parameter) or tuple(parameter.shape)
            for parameter in parameters_of(optimizer)
        ]
        return f"found {type(optimizer).__name__} optimizer {zlib.crc32(repr(described).encode()):08x}"


def fresh_census() -> Census:
    """Leaves out what an earlier run in this process has dropped, which could be taken for this run's."""
    gc.collect()
    return Census.take()


def unrecorded_scheduler(step: int) -> ResumeMismatch:
    return ResumeMismatch(
        f"the run resumed at step {step}, but its scheduler is not attached and would start over; if it never was, "
        'set it to where it had got. Then call attach(scheduler=...) before the loop, or use resume="harness" with '
        "your own checkpoints"
    )


def two_sessions() -> Unsupported:
    return Unsupported(
        "two optimizers that each resume from a session of their own step in one loop, and a kill between their "
        "commits would leave them at different iterations. Make the second a stock torch.optim optimizer and attach "
        'it to the first, or give both resume="harness"'
    )


def _members(targets: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Takes apart the lists and dicts of modules, optimizers and schedulers."""
    for name, target in targets.items():
        members = dict(enumerate(target)) if type(target) in (list, tuple) else target
        if type(members) is dict and members and all(hasattr(member, "state_dict") for member in members.values()):
            yield from ((f"{name}.{key}", member) for key, member in members.items())
        else:
            yield name, target


def _is_optimizer(target: Any) -> bool:
    wraps = hasattr(target, "__dict__") and hasattr(target, "step") and inner_optimizers(target)
    return isinstance(target, torch.optim.Optimizer) or bool(wraps)


def _is_plain_optimizer(found: Any) -> bool:
    return isinstance(found, torch.optim.Optimizer) and "param_groups" in vars(found) and not inner_optimizers(found)


def _is_ours(optimizer: Any) -> bool:
    return "_engine" in vars(optimizer)


def _is_unused(optimizer: Any) -> bool:
    return not _is_ours(optimizer) and all(parameter.grad is None for parameter in parameters_of(optimizer))
