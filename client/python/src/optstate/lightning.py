"""One callback that has Lightning save as it goes, and go on when its script is run again."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack
from numbers import Real
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.loops.fetchers import _DataLoaderIterDataFetcher, _PrefetchDataFetcher
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
from lightning.pytorch.utilities.combined_loader import _SUPPORTED_MODES
from lightning.pytorch.utilities.exceptions import SIGTERMException

from optstate.errors import Unsupported
from optstate.torch import _lightning_state
from optstate.torch._harness import Progress, Resuming, Source, replaced

__all__ = ["Resume"]

_SETTINGS = ("accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm", "precision")


class Resume(Resuming, pl.Callback):
    """Give it to Trainer: `callbacks=[Resume(optstate.local("runs"), "name")]`. An iteration is a training batch.

    Args:
        client: As for `optstate.torch.Run`, or a function that returns one, which only the first rank calls. The
            strategies that spawn or fork need the function.
        session: The session's name.
        options: Those of `optstate.torch.Run`, such as override, overhead, exclude and more objects to keep.
    """

    _trainer: Any = None
    _fetcher: Any = None
    _takeover: ExitStack | None = None
    _is_cut = _stopped_in_batch = False

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._give_back()
        if stage != "fit" or trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        if isinstance(trainer.strategy, DeepSpeedStrategy | FSDPStrategy | ModelParallelStrategy):
            raise Unsupported(f"optstate.lightning.Resume does not work with {type(trainer.strategy).__name__}")
        self._trainer, self._takeover = trainer, ExitStack()
        self._takeover.enter_context(replaced(trainer.fit_loop, setup_data=self._set_up_data))
        self._takeover.enter_context(replaced(trainer._checkpoint_connector, resume_start=self._read_checkpoint))

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._takeover:  # Lightning's first epoch runs them all.
            self._takeover.enter_context(replaced(trainer.fit_loop, on_advance_start=self._train))

    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException) -> None:
        self._give_back()

    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._give_back()

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("_client", "_session", "_options")} | {"_run": None}

    def _give_back(self) -> None:
        takeover, self._takeover = self._takeover, None
        if takeover:
            takeover.close()

    def _read_checkpoint(self, path: Any = None, *arguments: Any, **options: Any) -> None:
        """Passes over the checkpoint that Lightning writes when Slurm requeues a job, since the session has it all."""
        connector = self._trainer._checkpoint_connector
        is_requeued = path is not None and path == connector._hpc_resume_path
        if path and not is_requeued and ".lr_find" not in str(path) and ".scale_batch_size" not in str(path):
            raise Unsupported(
                "Resume goes on by itself, so call fit() without ckpt_path; to start from a checkpoint's weights, "
                "load them with load_from_checkpoint"
            )
        type(connector).resume_start(connector, None if is_requeued else path, *arguments, **options)

    def _set_up_data(self) -> None:
        """Leaves the loaders unstarted. Lightning starts them early, and a Run must see them draw their seeds."""
        fit = self._trainer.fit_loop
        is_tuning = self not in self._trainer.callbacks
        with ExitStack() as stack:
            if not is_tuning:
                stack.enter_context(replaced(_PrefetchDataFetcher, __iter__=_measure_only))
            type(fit).setup_data(fit)

    def _train(self) -> None:
        self._give_back()
        trainer, module = self._trainer, self._trainer.lightning_module
        if isinstance(trainer.fit_loop._data_fetcher, _DataLoaderIterDataFetcher):
            raise Unsupported("Resume cannot follow a training_step that takes dataloader_iter; take a batch instead")
        settings = {name: getattr(trainer, name) for name in _SETTINGS}
        settings |= {f"hparams.{name}": value for name, value in module.hparams.items() if isinstance(value, Real)}
        self._state = state = _lightning_state.State(trainer)
        progress = Progress(state.capture, state.restore, settings, self._terms)
        objects = _numbered("optimizer", trainer.optimizers)
        objects |= _numbered("scheduler", [config.scheduler for config in trainer.lr_scheduler_configs])
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        with self._open(trainer.is_global_zero, model=module, scaler=scaler, trainer=progress, **objects) as run:
            if progress.has_stopped or 0 <= trainer.max_steps <= trainer.global_step:
                state.set_epoch(state.recorded_epoch)
            elif self._run_epochs(progress):
                run.commit()
            else:
                state.set_epoch(run.epoch)
        raise StopIteration  # It is how an epoch tells Lightning that no more follow.

    def _run_epochs(self, progress: Progress) -> bool:
        """Returns whether the training stopped before its last epoch had ended."""
        trainer, fit = self._trainer, self._trainer.fit_loop
        for epoch in self.run.epochs(sys.maxsize if trainer.max_epochs == -1 else trainer.max_epochs):
            self._reload_loaders(epoch)
            self._state.set_epoch(epoch)
            fit.on_advance_start()
            with replaced(fit.epoch_loop, run=self._run_batches):
                fit.advance()
            fit.on_advance_end()
            fit.on_iteration_done()
            self._log(self._state.new_metrics())
            if (epoch + 1 != trainer.max_epochs or trainer.should_stop or self._is_cut) and fit.done:
                progress.has_stopped = trainer.should_stop and not self._stopped_in_batch
                return True
        return False

    def _reload_loaders(self, epoch: int) -> None:
        """Makes the loaders that an earlier epoch made, under `reload_dataloaders_every_n_epochs`."""
        fit, every = self._trainer.fit_loop, self._trainer.reload_dataloaders_every_n_epochs
        if every and epoch % every and epoch - fit._last_train_dl_reload_epoch > every:
            self._state.set_epoch(epoch - epoch % every)
            self._set_up_data()

    def _run_batches(self, fetcher: Any) -> None:
        trainer, loop = self._trainer, self._trainer.fit_loop.epoch_loop
        loop.reset()

        if fetcher is not self._fetcher:
            self._fetcher = fetcher
            self._source = Source(lambda: _batches_of(fetcher), fetcher.combined_loader.flattened, same_batches=True)
        self._is_cut = True
        for batch in self.run.batches(self._source):
            if trainer.received_sigterm:  # The signal waited for a save, and there is nothing more to do.
                raise SIGTERMException
            done = loop.batch_progress.current
            done.ready = done.started = done.processed = done.completed = self.run.batch - 1
            handed = _Handed(batch, fetcher.done)
            try:
                loop.advance(handed)
            except StopIteration:  # A hook has ended the epoch.
                break
            self._stopped_in_batch = trainer.should_stop
            loop.on_advance_end(handed)
            loop.on_iteration_done()
            self._log(self._state.new_metrics())
            if loop.done and (trainer.should_stop or not loop._num_ready_batches_reached()):
                return
            if 0 <= trainer.max_steps <= trainer.global_step:
                return
        self._is_cut = False


class _Handed:
    """Stands in for Lightning's fetcher, with the one batch that a Run has yielded."""

    def __init__(self, batch: Any, is_last: bool) -> None:
        self._batch, self.done = batch, is_last

    def __next__(self) -> tuple[Any, int, int]:
        return self._batch, 0, 0


def _batches_of(fetcher: Any) -> Iterator[Any]:
    iter(fetcher)
    while fetched := next(fetcher, None):
        yield fetched[0]


def _measure_only(fetcher: Any) -> Any:
    """Does as much of starting a fetcher as gives its loader a length."""
    combined = fetcher.combined_loader
    combined._iterator = _SUPPORTED_MODES[combined._mode]["iterator"](combined.flattened, combined._limits)
    return fetcher


def _numbered(kind: str, objects: list[Any]) -> dict[str, Any]:
    return {f"{kind}{index or ''}": each for index, each in enumerate(objects)}
