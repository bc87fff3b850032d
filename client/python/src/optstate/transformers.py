"""One callback that has Hugging Face's Trainer save as it goes, and go on when its script is run again."""

import inspect
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from itertools import islice
from typing import Any, cast

import numpy as np
from transformers import Trainer, TrainerCallback
from transformers.trainer_callback import ExportableState

from optstate.errors import Unsupported
from optstate.torch._harness import Progress, Resuming, Source, replaced

__all__ = ["Resume"]

_SETTINGS = ("seed", "data_seed", "max_grad_norm", "label_smoothing_factor", "neftune_noise_alpha", "fp16", "bf16")
_STATE = (
    "epoch",
    "global_step",
    "num_input_tokens_seen",
    "total_flos",
    "log_history",
    "best_metric",
    "best_global_step",
    "best_model_checkpoint",
)
_TOTALS = ("_tr_loss", "_total_loss_scalar", "_globalstep_last_logged", "current_flos")


class Resume(Resuming, TrainerCallback):
    """Give it to Trainer: `callbacks=[Resume(optstate.local("runs"), "name")]`. An iteration is an optimizer step.

    Args:
        client: As for `optstate.torch.Run`, or a function that returns one, which only the first rank calls.
        session: The session's name.
        options: Those of `optstate.torch.Run`, such as override, overhead, exclude and more objects to keep.
    """

    _trainer: Any = None
    _is_training = _stopped_at_step_end = False

    def on_train_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        trainer = self._trainer = _calling_trainer(self)
        if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
            raise Unsupported("optstate.transformers.Resume does not work with DeepSpeed or FSDP")
        if state.global_step:
            raise Unsupported("Resume goes on by itself; call train() without resume_from_checkpoint")
        # Trainer's first epoch runs them all, and opens each itself.
        self._takeover = ExitStack()
        self._takeover.enter_context(replaced(trainer, _run_epoch=self._train))
        self._takeover.enter_context(replaced(trainer.callback_handler, on_epoch_begin=lambda _, __, control: control))

    def on_log(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        if self._is_training:
            self._log(objects["logs"])

    def _train(self, **arguments: Any) -> None:
        self._takeover.close()
        trainer = self._trainer
        settings = {name: getattr(trainer.args, name, None) for name in _SETTINGS}
        progress = Progress(self._capture, self._restore, settings, self._terms)
        run = self._open(
            trainer.is_world_process_zero(),
            model=trainer.model,
            optimizer=trainer.optimizer,
            scheduler=trainer.lr_scheduler,
            scaler=trainer.accelerator.scaler,
            trainer=progress,
        )
        with run, replaced(self, _is_training=True):
            if not progress.has_stopped and trainer.state.global_step < trainer.state.max_steps:
                self._run_epochs(progress, arguments)
        trainer.control.should_training_stop = True

    def _run_epochs(self, progress: Progress, arguments: dict[str, Any]) -> None:
        trainer = self._trainer
        source = Source(lambda: self._windows(arguments), [arguments["train_dataloader"]], same_batches=False)
        for epoch in self.run.epochs(trainer.state.num_train_epochs):
            trainer.control = trainer.callback_handler.on_epoch_begin(trainer.args, trainer.state, trainer.control)
            self._run_epoch(source, arguments | {"epoch": epoch, "epochs_trained": epoch})
            if trainer.control.should_training_stop:
                progress.has_stopped = not self._stopped_at_step_end
                break
        else:
            return
        self.run.commit()

    def _run_epoch(self, source: Source, arguments: dict[str, Any]) -> None:
        """Has Trainer run one epoch, as it would after skipping the batches that are done."""
        trainer, handler, loader = self._trainer, self._trainer.callback_handler, arguments["train_dataloader"]
        for owner in (loader, getattr(getattr(loader, "batch_sampler", None), "batch_sampler", None)):
            if hasattr(owner, "set_epoch"):
                owner.set_epoch(arguments["epoch"])  # type: ignore[union-attr]
        windows = cast(Generator[Any, None, None], self.run.batches(source))
        first = next(windows, None)
        done = (self.run.batch - (first is not None)) * trainer.args.gradient_accumulation_steps
        on_step_end, on_epoch_end = handler.on_step_end, handler.on_epoch_end

        def batches() -> Iterator[Any]:
            if first:
                yield from first[1]
            while window := next(windows, None):
                yield from window[1]

        def end_step(*given: Any) -> Any:
            control = on_step_end(*given)
            self._stopped_at_step_end = control.should_training_stop
            return control

        def end_epoch(args: Any, state: Any, control: Any) -> Any:
            if not control.should_training_stop and not control.should_epoch_stop:
                next(windows, None)  # The last iteration ends, and no window follows.
            return on_epoch_end(args, state, control)

        with (
            closing(windows),
            replaced(trainer, get_resumed_dataloader=lambda given, _: given, _load_rng_state=lambda _: None),
            replaced(trainer.args, ignore_data_skip=False),
            replaced(handler, on_step_end=end_step, on_epoch_end=end_epoch),
        ):
            resumed = {"resume_from_checkpoint": self._session, "steps_trained_in_current_epoch": done}
            trainer._run_epoch(**arguments | resumed | {"train_dataloader": batches()})

    def _windows(self, arguments: dict[str, Any]) -> Iterator[tuple[Any, list[Any]]]:
        """Yields the batches of each optimizer step together, since Trainer fetches them before it uses any.

        The empty array ahead of them has a row for each sample, by which a Run sees a change of the batch size.
        """
        args = self._trainer.args
        size = np.empty((self._trainer.get_total_train_batch_size(args), 0))
        batches = islice(iter(arguments["train_dataloader"]), arguments["steps_in_epoch"])
        while window := list(islice(batches, args.gradient_accumulation_steps)):
            yield size, window

    def _callbacks(self) -> dict[str, Any]:
        callbacks = [each for each in self._trainer.callback_handler.callbacks if isinstance(each, ExportableState)]
        kinds = [type(each).__name__ for each in callbacks]
        return {f"{kind} {kinds[:index].count(kind)}": callbacks[index] for index, kind in enumerate(kinds)}

    def _capture(self) -> dict[str, Any]:
        trainer = self._trainer
        return {
            "state": {name: getattr(trainer.state, name) for name in _STATE},
            "totals": {name: getattr(trainer, name) for name in _TOTALS},
            "callbacks": {name: each.state().get("attributes", {}) for name, each in self._callbacks().items()},
        }

    def _restore(self, stored: dict[str, Any]) -> None:
        vars(self._trainer.state).update(stored["state"])
        vars(self._trainer).update(stored["totals"])
        for name, callback in self._callbacks().items():
            vars(callback).update(stored["callbacks"].get(name, {}))


def _calling_trainer(callback: Resume) -> Trainer:
    """Trainer hands its callbacks everything but itself."""
    frame = inspect.currentframe()
    while frame:
        caller = frame.f_locals.get("self")
        if isinstance(caller, Trainer) and callback in caller.callback_handler.callbacks:
            if not hasattr(caller, "_run_epoch"):
                raise Unsupported("optstate.transformers.Resume needs a newer release of transformers")
            return caller
        frame = frame.f_back
    raise Unsupported("optstate.transformers.Resume must be a callback of the Trainer that is training")
