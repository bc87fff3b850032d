"""The ways to save a JAX pytree, and their loop."""

import shutil
import time
from pathlib import Path
from threading import Thread
from typing import Any

import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp

import optstate.jax
from bench.contestants.savers import check_session
from bench.models import Model
from bench.saving import Cost, measure


class _Loop:
    """A matrix product and an AdamW step, compiled as one and in place."""

    def __init__(self, model: Model) -> None:
        keys = jax.random.split(jax.random.key(0), len(model.shapes))
        parameters = {str(index): jax.random.uniform(keys[index], shape) for index, shape in enumerate(model.shapes)}
        adamw = optax.adamw(1e-3)

        def step(state: Any, square: jax.Array) -> Any:
            updates, moments = adamw.update(state["parameters"], state["moments"], state["parameters"])
            return {
                "parameters": optax.apply_updates(state["parameters"], updates),
                "moments": moments,
            }, square @ square

        self.state = {"parameters": parameters, "moments": adamw.init(parameters)}
        self._square = jnp.ones((512, 512))
        self._step = jax.jit(step, donate_argnums=0)

    def iterate(self, could_stop: bool) -> bool:
        self.state, _ = jax.block_until_ready(self._step(self.state, self._square))
        return could_stop

    def check(self, loaded: Any) -> None:
        if not jax.tree.all(jax.tree.map(jnp.array_equal, self.state, loaded)):
            raise AssertionError("the saved state is not the one that was trained")


class _Ours:
    def __init__(self, loop: _Loop, address: str) -> None:
        self._loop, self._client = loop, optstate.connect(address)
        self._run = optstate.jax.Run(self._client, "bench", loop.state, every=1)

    def save(self) -> None:
        self._run.commit(self._loop.state)

    def durable_at(self) -> float | None:
        return self._run._saver.writer.written_at

    def tidy(self) -> None:
        pass

    def check(self) -> None:
        self._run.flush()
        check_session(self._client, jax.device_get(jax.tree.leaves(self._loop.state)))


class _Orbax:
    """Its asynchronous manager, without compression. Deleting the older saves is not charged to it."""

    def __init__(self, loop: _Loop, directory: str) -> None:
        self._loop, self._directory = loop, Path(directory)
        handler = ocp.PyTreeCheckpointHandler(use_ocdbt=True, use_compression=False)
        self._manager = ocp.CheckpointManager(self._directory, item_handlers=handler)
        self._saves = 0
        self._durable_at: float | None = None

    def save(self) -> None:
        self._saves += 1
        self._durable_at = None
        self._manager.save(self._saves, args=ocp.args.PyTreeSave(self._loop.state))
        Thread(target=self._note_durable).start()

    def durable_at(self) -> float | None:
        return self._durable_at

    def tidy(self) -> None:
        shutil.rmtree(self._directory / str(self._saves - 1), ignore_errors=True)

    def check(self) -> None:
        self._manager.wait_until_finished()
        places = ocp.checkpoint_utils.construct_restore_args(self._loop.state)
        self._loop.check(self._manager.restore(self._saves, args=ocp.args.PyTreeRestore(self._loop.state, places)))

    def _note_durable(self) -> None:
        self._manager.wait_until_finished()
        self._durable_at = time.monotonic()


def trial(model: Model, ours: bool, place: str) -> Cost:
    loop = _Loop(model)
    return measure(_Ours(loop, place) if ours else _Orbax(loop, place), loop.iterate, model)
