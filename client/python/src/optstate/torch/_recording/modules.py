"""A module: its tensors, which of them train, each part's mode, and the attributes that change."""

import weakref
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
import xxhash
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from optstate._arrays import as_bytes
from optstate.errors import ResumeMismatch, Unsupported
from optstate.torch._recording.attributes import Attributes, generators_in, is_library, is_module_state
from optstate.torch._recording.keeper import Keeper, Stored, Terms
from optstate.torch._recording.packing import Packer, Unpacker, is_plain, sample_checksum
from optstate.torch._tensors import borrow, plain_name

_MODULE_KEYS = frozenset(vars(nn.Module()))


def unwrapped(module: nn.Module) -> nn.Module:
    """Returns the module inside DistributedDataParallel and torch.compile."""
    while True:
        if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
            module = module.module
        elif "_orig_mod" in module._modules:
            module = module.get_submodule("_orig_mod")
        else:
            return module


class KeptModule(Keeper):
    order = 0

    def __init__(self, name: str, module: nn.Module, exclude: Sequence[str]) -> None:
        super().__init__(name, module)
        self._exclude = exclude
        self._excluded: dict[str, tuple[Any, str]] = {}
        self._is_sealed = False
        self._decisions: tuple[int, dict[str, bool]] = (0, {})
        self._attributes: weakref.WeakKeyDictionary[nn.Module, tuple[Attributes, Attributes]]
        self._attributes = weakref.WeakKeyDictionary()
        self._parts_at_first = {path for path, _ in self._parts()}
        for path, part in self._parts():
            self._attributes_of(path, part, at_first=True)
        self._declared_frozen = self._frozen(self._entries())
        self._unset = [
            f"{path}.{key}".lstrip(".")
            for path, part in self._parts()
            for key, buffer in part._buffers.items()
            if buffer is None
        ]
        self._thawed_or_frozen: set[str] = set()
        self.generators = self._find_generators()

    def tensor_name(self, key: str) -> str:
        return key if self.name == "model" else f"{self.name}/{key}"

    def tensors(self) -> dict[str, Tensor]:
        return {key: value for key, value in self._entries().items() if isinstance(value, Tensor)}

    def seal(self) -> None:
        """Notes the excluded tensors as the loop begins. They must stay so."""
        for key, tensor in self.tensors().items() if self._exclude else ():
            if self.is_excluded(key):
                self._checksum(key, tensor)
        self._is_sealed = True

    def buffers(self) -> dict[str, Tensor]:
        """Returns the buffers that are in the module's `state_dict()`."""
        return {
            f"{path}.{key}".lstrip("."): buffer
            for path, part in self._parts()
            for key, buffer in part._buffers.items()
            if buffer is not None and key not in part._non_persistent_buffers_set and is_plain(buffer)
        }

    def capture(self, packer: Packer) -> Stored:
        entries = self._entries()
        names, others, excluded = {}, {}, {}
        prefix, has_patterns = self.tensor_name(""), bool(self._exclude)
        for key, value in entries.items():
            if not has_patterns and (name := packer.name_of(value)):
                names[key] = name
            elif not isinstance(value, Tensor) or key.endswith("_extra_state"):
                others[key] = value
            elif has_patterns and self.is_excluded(key):
                excluded[key] = self._checksum(key, value)
                packer.left_out.add(id(value))
            elif value.layout != torch.strided:
                others[key] = value
            elif value.is_quantized or value.is_meta:
                raise Unsupported(f"{key!r} of {self.name} is quantized or has no values; leave it out with exclude=")
            elif not is_lazy(value):
                names[key] = packer.add(prefix + key, value)
        return {"names": names, "others": others, "excluded": excluded, "frozen": self._frozen(entries)}

    def capture_rest(self, stored: Stored, packer: Packer) -> None:
        """Adds what may refer to the tensors of any module."""
        stored["others"] = packer.pack(stored["others"], f"{self.name}/state")
        stored["declared frozen"], stored["unset"] = self._declared_frozen, self._unset
        stored["evaluating"], stored["attributes"] = [], {}
        for path, part in self._parts():
            if not part.training:
                stored["evaluating"].append(path)
            own, unsaved = self._attributes_of(path, part)
            if own.moved() or (part._non_persistent_buffers_set and unsaved.moved()):
                way = f"{self.name}/attributes/{path}"
                pair = [own.capture(packer, way, is_module_state), unsaved.capture(packer, way, is_module_state)]
                if any(pair):
                    stored["attributes"][path] = pair

    def compare(self, stored: Stored, terms: Terms) -> bool:
        if "declared frozen" not in stored or "found" in stored or not self.attached:
            return False
        self._thawed_or_frozen = set(stored["declared frozen"]) ^ set(self._declared_frozen)
        self._thawed_or_frozen &= stored["names"].keys() & self._entries().keys()
        for key in sorted(self._thawed_or_frozen)[:1]:
            was, now = ("trained", "frozen") if key in self._declared_frozen else ("frozen", "trained")
            terms.differs(f"{key!r} of {self.name} began {was}, and now begins {now}")
        return bool(self._thawed_or_frozen)

    def check(self, stored: Stored, unpacker: Unpacker, terms: Terms) -> None:
        entries, names = self.tensors(), self._names(stored, unpacker)
        unset = set(stored.get("unset", ())).intersection(self._unset)
        subject = f"session {terms.session!r}"
        for key in [key for key in names if key not in entries and key not in unset and not self.is_excluded(key)][:1]:
            raise ResumeMismatch(
                f"{subject} recorded {key!r} of {self.name}, which this script's module lacks. Build the module with "
                f"it before the loop, as it was when the run stopped, or drop it with exclude=[{key!r}]"
            )
        checksums = stored.get("excluded", {})
        for key, tensor in entries.items():
            if key in checksums:
                if self._checksum(key, tensor) != checksums[key]:
                    raise ResumeMismatch(
                        f"{key!r} of {self.name} was excluded from {subject}, and no longer has the values that the "
                        "run trained with; load the same weights before the loop"
                    )
            elif self.is_excluded(key) or is_lazy(tensor) or key in (stored.get("others") or stored.get("state") or ()):
                continue
            elif key in names:
                self._check_fit(key, tensor, unpacker.tensors[names[key]], terms)
            elif "names" in stored:
                terms.differs(f"{self.name} has a new tensor {key!r}")

    def restore(self, stored: Stored, unpacker: Unpacker) -> None:
        module = unwrapped(self.target)
        names = self._names(stored, unpacker)
        self._make_room({key: names[key] for key in stored.get("unset", ()) if key in names}, unpacker)
        entries = self._entries()
        own = {
            id(tensor) for part in module.modules() for tensor in (*part._parameters.values(), *part._buffers.values())
        }
        computed = {}
        for key, name in names.items():
            if not isinstance(tensor := entries.get(key), Tensor):
                continue
            if id(tensor) not in own:  # A hook of `state_dict` made it, so only its counterpart can load it.
                computed[key] = unpacker.tensors[name].clone()
            elif unpacker.live.get(name) is not tensor and _fill(tensor, unpacker.tensors[name]):
                unpacker.claim(name, tensor)
        if computed:
            module.load_state_dict(computed, strict=False)
        if "frozen" in stored:
            frozen, declared = set(stored["frozen"]), set(self._declared_frozen)
            for key, tensor in entries.items():
                if isinstance(tensor, nn.Parameter) and (key in names or key in stored["excluded"]):
                    tensor.requires_grad_(key not in (declared if key in self._thawed_or_frozen else frozen))

    def claim(self, stored: Stored, unpacker: Unpacker) -> None:
        """Says which of the stored tensors are the module's, without writing them."""
        tensors = self.tensors()
        for key, name in self._names(stored, unpacker).items():
            if key in tensors:
                unpacker.claim(name, tensors[key])

    def restore_rest(self, stored: Stored, unpacker: Unpacker) -> None:
        if others := stored.get("others", stored.get("state")):
            unwrapped(self.target).load_state_dict(
                {plain_name(key): value for key, value in unpacker.unpack(others).items()}, strict=False
            )
        if "evaluating" not in stored:
            return
        evaluating = set(stored["evaluating"])
        for path, part in self._parts():
            part.training = path not in evaluating
            pair = stored["attributes"].get(path, ({}, {}))
            for attributes, values in zip(self._attributes_of(path, part), pair, strict=True):
                attributes.restore(values, unpacker)
        self.target.training = unwrapped(self.target).training

    def unsaved_buffers(self) -> set[str]:
        """Returns the keys of the buffers that the module keeps out of its `state_dict()`."""
        return {plain_name(key) for key, _ in unwrapped(self.target).named_buffers()} - self._entries().keys()

    def _entries(self) -> dict[str, Any]:
        entries: dict[str, Any] = unwrapped(self.target).state_dict(keep_vars=True)
        keys = "\n" + "\n".join(entries)
        if "_orig_mod." in keys or "\nmodule." in keys:
            plain = {plain_name(key): value for key, value in entries.items()}
            return plain if len(plain) == len(entries) else entries
        return entries

    def _parts(self) -> list[tuple[str, nn.Module]]:
        parts = unwrapped(self.target).named_modules()
        return [
            (path.replace("._orig_mod", ""), part)
            for path, part in parts
            if not part._modules or unwrapped(part) is part
        ]

    def _attributes_of(self, path: str, part: nn.Module, *, at_first: bool = False) -> tuple[Attributes, Attributes]:
        """Returns a part's plain attributes, and the buffers that it keeps out of its `state_dict()`."""
        if (known := self._attributes.get(part)) is None:
            replaced = not at_first and path in self._parts_at_first
            private = [key for key in vars(part) if key.startswith("_") and is_library(part)]
            own = Attributes(vars(part), _MODULE_KEYS.union(private, ("weight", "bias")), new=replaced)
            saved = frozenset(part._buffers.keys() - part._non_persistent_buffers_set)
            known = own, Attributes(part._buffers if part._non_persistent_buffers_set else {}, saved)
            self._attributes[part] = known
        return known

    def _find_generators(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for path, part in self._parts():
            if not is_library(part) or any(isinstance(value, torch.Generator) for value in vars(part).values()):
                found |= generators_in(part, f"{self.name}/{path}", within=nn.Module)
        return found

    def _names(self, stored: Stored, unpacker: Unpacker) -> Mapping[str, str]:
        """Returns the stored tensor of each key. A record that has no such list goes by the usual names."""
        if "names" in stored:
            names: Mapping[str, str] = stored["names"]
            return names
        return {key: name for key in self.tensors() if (name := self.tensor_name(key)) in unpacker.tensors}

    def _make_room(self, names: Mapping[str, str], unpacker: Unpacker) -> None:
        """Gives a tensor to each buffer that is None until the module has run."""
        for path, part in self._parts():
            for attribute in [attribute for attribute, buffer in part._buffers.items() if buffer is None]:
                if (name := names.get(f"{path}.{attribute}".lstrip("."))) is not None:
                    device = next((p.device for p in self.target.parameters()), "cpu")
                    part._buffers[attribute] = torch.empty_like(unpacker.tensors[name], device=device)

    def _check_fit(self, key: str, tensor: Tensor, stored: Tensor, terms: Terms) -> None:
        if isinstance(tensor, nn.Parameter) and tensor.shape != stored.shape:
            terms.differs(
                f"{key!r} of {self.name} had shape {tuple(stored.shape)} when the run stopped, not "
                f"{tuple(tensor.shape)} (build a parameter that has grown at its grown size)"
            )

    def _frozen(self, entries: Mapping[str, Any]) -> list[str]:
        frozen = [key for key, value in entries.items() if not getattr(value, "requires_grad", True)]
        return [key for key in frozen if type(entries[key]) is not Tensor and isinstance(entries[key], nn.Parameter)]

    def is_excluded(self, key: str) -> bool:
        if not self._exclude:
            return False
        if self._decisions[0] != len(self._exclude):
            self._decisions = (len(self._exclude), {})
        decisions = self._decisions[1]
        if key not in decisions:
            spellings = (key, f"{self.name}/{key}")
            decisions[key] = any(fnmatchcase(name, pattern) for pattern in self._exclude for name in spellings)
        return decisions[key]

    def _checksum(self, key: str, tensor: Tensor) -> str:
        """Reads all of an excluded tensor only when a glance says that it may have changed."""
        mark = (tensor._version, sample_checksum(tensor)) if is_plain(tensor) else tensor._version
        if key not in self._excluded or self._excluded[key][0] != mark:
            checksum = _content_checksum(tensor)
            if self._is_sealed and key in self._excluded and checksum != self._excluded[key][1]:
                raise Unsupported(
                    f"{key!r} of {self.name} is excluded, but has changed in the loop, so the run could not resume; "
                    "take it out of exclude="
                )
            self._excluded[key] = mark, checksum
        return self._excluded[key][1]


def _content_checksum(tensor: Tensor) -> str:
    local = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    local = local.int_repr() if local.is_quantized else local
    content = as_bytes(borrow(local)).data if is_plain(local) else repr(tuple(local.shape)).encode()
    return xxhash.xxh3_64_hexdigest(content)


def _fill(tensor: Tensor, stored: Tensor) -> bool:
    """Gives a tensor of the script the stored values. A buffer also takes their shape and type."""
    if is_lazy(tensor):
        tensor.materialize(stored.shape)
    if isinstance(tensor, nn.Parameter):
        if tensor.shape != stored.shape:
            return False
    elif (tensor.shape, tensor.dtype) != (stored.shape, stored.dtype) or 0 in tensor.stride():
        tensor.data = stored.to(tensor.device, copy=True)
        return True
    with torch.inference_mode(tensor.is_inference()):
        tensor.detach().copy_(stored)
    return True
