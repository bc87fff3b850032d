"""DiLoCo (Douillard et al., 2023, arXiv:2311.08105) for a pytree that the script trains as it likes."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, TypeVar

import jax
import numpy as np

from optstate._arrays import Array, as_array, as_parameters
from optstate._client import Client
from optstate._diloco.front import Front
from optstate._diloco.joining import join
from optstate._diloco.model import Declaration
from optstate._diloco.plan import NOT_GIVEN, Plan
from optstate._diloco.replica import Replica
from optstate._round_records import Round
from optstate.errors import InvalidArgument, ResumeMismatch
from optstate.jax._run import Run
from optstate.jax._tree import flatten, form_of

T = TypeVar("T")

_IN_RUN: Any = object()
_STATISTICS = ("batch_stats/*", "*/batch_stats/*")  # Where Flax keeps them.


class DiLoCo(Front):
    """Merges the workers' progress on the server every few steps. Train from `parameters`, and pass the tree through
    `step` after each inner step.

    The arguments and other members are those of `optstate.torch.DiLoCo`. Leaves that are not floating-point are
    buffers, and so are those whose paths match a pattern in `buffers`. With `run`, the parameters are a part of
    `run.state`, where `step` finds them and where results are put.
    """

    def __init__(
        self,
        parameters: Any,
        *,
        client: Client,
        session: str,
        worker: str | int,
        workers: int | None = None,
        every: int | None = NOT_GIVEN,
        seconds: float | None = None,
        fragments: int = 1,
        overlap: int = 0,
        mix: float | None = None,
        weight: float = 1.0,
        buffers: Sequence[str] = _STATISTICS,
        run: Run | None = None,
        on_wait: Callable[[Round], object] | None = None,
        resume: bool = True,
        **options: Any,
    ) -> None:
        plan = Plan.read(every, seconds, fragments, overlap, mix, weight)
        patterns = [buffers] if isinstance(buffers, str) else buffers
        self._model = _TreeModel(parameters, patterns) if run is None else _PartOfRun(parameters, patterns, run)
        self._replica = Replica(self._model, plan, on_wait)
        self._start_was_read = run is not None  # A Run makes sure of that itself.
        options |= {"workers": workers, "resume": resume}
        self._replica.join(lambda: join(client, session, worker, self._model.declare(), plan, options), run)

    @property
    def parameters(self) -> Any:
        """The tree to train on: at first the session's weights, and then what the last call returned."""
        self._start_was_read = True
        return self._model.get()

    def step(self, parameters: Any = _IN_RUN) -> Any:
        """Counts an inner step that led to this tree, and returns the tree to go on from."""
        self._hold(parameters)
        self._replica.count_step()
        return self.parameters

    def sync(self, parameters: Any = _IN_RUN) -> Any:
        """Contributes the steps so far, waits for the round to close, and returns its result."""
        self._hold(parameters)
        self._replica.sync()
        return self.parameters

    def reload(self) -> Any:
        """Discards the local steps, and returns the session's current weights."""
        self._replica.reload()
        return self.parameters

    def _hold(self, parameters: Any) -> None:
        if not self._start_was_read:  # The first round would take the jump between the two for training.
            raise ResumeMismatch(
                f"training began from the script's own weights, not those of session {self.session.name!r}; "
                "begin with `params = diloco.parameters`"
            )
        self._model.hold(parameters)


class _TreeModel:
    """Implements optstate._diloco.model.Model. It computes on the host, and touches the tree only when it must."""

    xp: Any = np

    def __init__(self, tree: Any, buffers: Sequence[str]) -> None:
        self._tree = tree
        leaves, self._structure = flatten(tree)
        self._forms = {name: form_of(leaf) for name, leaf in leaves.items()}
        self._buffers = {
            name
            for name, leaf in leaves.items()
            if not jax.numpy.issubdtype(jax.numpy.result_type(leaf), jax.numpy.floating)
            or any(fnmatchcase(name, pattern) for pattern in buffers)
        }

    def get(self) -> Any:
        return self._tree

    def put(self, tree: Any) -> None:
        self._tree = tree

    def hold(self, tree: Any) -> None:
        """Takes the tree that the script has trained."""
        if tree is _IN_RUN:
            raise InvalidArgument("give the tree of parameters, as in `params = diloco.step(params)`")
        self.put(tree)

    def declare(self) -> Declaration:
        trained = {
            name: as_parameters(name, leaf) for name, leaf in self._leaves().items() if name not in self._buffers
        }
        return Declaration(trained, self.buffer_values(self._buffers))

    def check_shares(self, parameters: Collection[str], session: str) -> None:
        """`_leaves` does."""

    def differences(self, start: Mapping[str, Array], *, on_host: bool) -> Iterator[tuple[str, Array]]:
        for name, own in self._on_host(start).items():
            # From the weights as the model held them, or a half-precision model's rounding would count as training.
            held = start[name].astype(own.dtype, copy=False)
            yield name, np.asarray(np.subtract(held, own, dtype=start[name].dtype, casting="unsafe"))

    def buffer_values(self, names: Collection[str]) -> dict[str, Array]:
        leaves = self._leaves()
        return {name: as_array(name, leaves[name]).copy() for name in leaves if name in names and name in self._buffers}

    def mixed(self, values: Mapping[str, Array], mix: float) -> dict[str, Array]:
        owns = self._on_host(values)
        return {name: np.asarray(at + (owns[name].astype(at.dtype) - at) * mix) for name, at in values.items()}

    def write(self, arrays: Mapping[str, Array], tensors: Mapping[str, Array]) -> None:
        # Copied, since the script may donate a leaf to a function that writes over it.
        written = {name: self._forms[name](array.copy()) for name, array in {**arrays, **tensors}.items()}
        self.put(jax.tree.unflatten(self._structure, list((self._leaves() | written).values())))

    def to_host(self, tensor: Any) -> Array:
        return np.asarray(tensor)

    def beside(self, name: str, values: Any) -> Array:
        return np.array(values)

    def lead(self, action: Callable[[], T]) -> T:
        return action()

    def share(self, names: Collection[str]) -> None:
        """A worker is one process."""

    def _on_host(self, like: Mapping[str, Array]) -> dict[str, Array]:
        leaves = self._leaves()
        arrays = {name: np.asarray(own) for name, own in jax.device_get({name: leaves[name] for name in like}).items()}
        for name, own in arrays.items():
            if own.shape != like[name].shape:
                raise InvalidArgument(f"leaf {name!r} has changed shape from {like[name].shape} to {own.shape}")
        return arrays

    def _leaves(self) -> dict[str, Any]:
        leaves, structure = flatten(self.get())
        if structure != self._structure:
            raise InvalidArgument(f"the tree is {structure}, but DiLoCo was made with {self._structure}")
        return leaves


class _PartOfRun(_TreeModel):
    """Parameters that are a subtree of a Run's state, and so a range of its leaves."""

    def __init__(self, tree: Any, buffers: Sequence[str], run: Run) -> None:
        if not isinstance(run, Run):
            raise InvalidArgument(f"run is a {type(run).__name__}; give an optstate.jax.Run")
        super().__init__(tree, buffers)
        self._tree, self._run = None, run
        marked = jax.tree.leaves(run._state, lambda node: node is tree)
        places = [index for index, node in enumerate(marked) if node is tree]
        if len(places) != 1:
            raise InvalidArgument(
                "with run=, give the one part of run.state that is shared, such as run.state['params']"
            )
        self._place = slice(places[0], places[0] + self._structure.num_leaves)

    def get(self) -> Any:
        return jax.tree.unflatten(self._structure, jax.tree.leaves(self._run._state)[self._place])

    def put(self, tree: Any) -> None:
        leaves, structure = jax.tree.flatten(self._run._state)
        leaves[self._place] = jax.tree.leaves(tree)
        self._run._change(jax.tree.unflatten(structure, leaves))

    def hold(self, tree: Any) -> None:
        if tree is not _IN_RUN:
            raise InvalidArgument("with run=, assign the trained state to run.state, and then call step() with no tree")
