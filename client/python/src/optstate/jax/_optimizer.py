"""Steps any JAX pytree through a session."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from optstate._arrays import Array
from optstate._client import Client
from optstate._session import Session
from optstate.jax._tree import flatten, form_of


class Optimizer:
    """Keeps a pytree of parameters in a session. Each leaf is a tensor named by its path, such as "dense/kernel".

    Leaves come back with the structure, shapes, types and devices that they went in with. Half-precision
    leaves have float32 masters on the server, and leaves that are not floating-point are stored unchanged.
    `options` are those of `Client.create`, such as rule, lr and resume.
    """

    def __init__(self, parameters: Any, *, client: Client, session: str, **options: Any) -> None:
        leaves, self._structure = flatten(parameters)
        self._forms = {name: form_of(leaf) for name, leaf in leaves.items()}
        arrays = {name: np.asarray(leaf) for name, leaf in leaves.items()}
        buffers = {name: array for name, array in arrays.items() if array.dtype.kind in "iub"}
        trained = {name: array for name, array in arrays.items() if name not in buffers}
        self.session: Session = client.create(session, trained, buffers=buffers, **options)

    @property
    def parameters(self) -> Any:
        return self._tree(self.session.parameters)

    @property
    def probe(self) -> Any:
        """Where to take the next gradient: the look-ahead point under `nesterov`, else the parameters."""
        return self._tree(self.session.probe)

    @property
    def step_count(self) -> int:
        return self.session.step_count

    def step(self, gradients: Any, **options: Any) -> Any:
        """Applies a tree of gradients and returns the new `probe`. A leaf whose gradient is None does not move.

        `options` are those of `Session.step`, such as lr and extra.
        """
        leaves, _ = flatten(gradients, none_is_leaf=True)
        given = {name: leaf for name, leaf in leaves.items() if leaf is not None and name not in self.session.buffers}
        self.session.step(jax.device_get(given), **options)
        return self.probe

    def _tree(self, trained: Mapping[str, Array]) -> Any:
        arrays = {**trained, **self.session.buffers}
        return jax.tree.unflatten(self._structure, [restore(arrays[name]) for name, restore in self._forms.items()])
