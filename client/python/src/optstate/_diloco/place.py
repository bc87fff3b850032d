"""Where a worker stands in the rounds, and the form in which a Run keeps that."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from optstate import _extra
from optstate._blocks import Blocks
from optstate._diloco.flight import Parcel
from optstate._diloco.model import Model


@dataclass
class Place:
    """Where the worker stands. Each of its processes has a copy."""

    step: int = 0
    """The session's, when the model last took weights from it."""
    timeline: str = ""
    steps: int = 0
    """The inner steps since the last fragment that has landed was packed."""
    ages: list[int] = field(default_factory=list)
    """For each fragment, the inner steps that its next contribution will hold."""
    due: bool = False
    packed_at: int | None = None
    """The value of `steps` when the fragment that is under way was packed."""
    finishing: bool = False
    """All the round's remaining fragments are due."""
    sessions_outer: dict[str, Any] = field(default_factory=dict)
    outer: dict[str, Any] = field(default_factory=dict)
    extra: Any = None
    metrics: dict[str, float] = field(default_factory=dict)
    counted: bool | None = None


def write_worker(place: Place, residuals: Mapping[str, Any], parcel: Parcel | None) -> dict[str, Any]:
    """Returns arrays and tensors by name. All that is not one goes in the array "plain"."""
    plain: dict[str, Any] = {"place": vars(place)}
    kinds: dict[str, Mapping[str, Any]] = {"residual": residuals}
    if parcel:
        blocks = {name: values for name, values in parcel.gradients.items() if isinstance(values, Blocks)}
        plain["parcel"] = vars(replace(parcel, gradients={}, buffers={}, residuals={}))
        plain["encodings"] = {name: values.encoding for name, values in blocks.items()}
        gradients = parcel.gradients | {name: values.data for name, values in blocks.items()}
        kinds |= {"gradient": gradients, "buffer": parcel.buffers, "residual if counted": parcel.residuals}
    tensors = {f"{kind}/{name}": values for kind, named in kinds.items() for name, values in named.items()}
    return tensors | {"plain": np.frombuffer(_extra.encode(plain), np.uint8)}


def read_worker(state: Mapping[str, Any], model: Model) -> tuple[Place, dict[str, Any], Parcel | None]:
    """Reverses `write_worker`. The results share no memory with `state`."""

    def of_kind(kind: str) -> list[tuple[str, Any]]:
        return [(key.partition("/")[2], values) for key, values in state.items() if key.startswith(kind + "/")]

    plain, parcel = _extra.decode(model.to_host(state["plain"]).tobytes()), None
    if "parcel" in plain:
        parcel = Parcel(**plain["parcel"])
        for name, values in of_kind("gradient"):
            array, encoding = model.to_host(values).copy(), plain["encodings"].get(name)
            parcel.gradients[name] = Blocks(encoding, array) if encoding else array
        parcel.buffers = {name: model.to_host(values).copy() for name, values in of_kind("buffer")}
        parcel.residuals = {name: model.beside(name, values) for name, values in of_kind("residual if counted")}
    return Place(**plain["place"]), {name: model.beside(name, values) for name, values in of_kind("residual")}, parcel
