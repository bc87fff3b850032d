"""What a Lightning trainer holds beside its module, optimizers and schedulers."""

from typing import Any

import torch
from torchmetrics import Metric

_KEPT_BY_THE_RUN = ("optimizer_states", "lr_schedulers", "loops", "hyper_parameters", "datamodule_hyper_parameters")
_LOG_OPTIONS = ("prog_bar", "logger", "on_step", "on_epoch", "enable_graph", "add_dataloader_idx", "metric_attribute")


class State:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._reported: dict[str, Any] = {}
        self.recorded_epoch = 0

    def set_epoch(self, epoch: int) -> None:
        """Stands just before an epoch."""
        progress = self._trainer.fit_loop.epoch_progress
        for tracker in (progress.total, progress.current):
            tracker.ready = tracker.started = tracker.processed = tracker.completed = epoch

    def new_metrics(self) -> dict[str, Any]:
        """Returns what has been logged since the last call."""
        metrics, reported = self._trainer._logger_connector._callback_metrics, self._reported
        self._reported = dict(metrics)
        return {name: value for name, value in metrics.items() if value is not reported.get(name)}

    def capture(self) -> dict[str, Any]:
        trainer, logs = self._trainer, self._trainer._logger_connector
        checkpoint = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
        for key in (*_KEPT_BY_THE_RUN, "datamodule_hparams_name", "hparams_type", "datamodule_hparams_type"):
            checkpoint.pop(key, None)
        if _is_part_of(checkpoint.get("state_dict", {}), trainer.lightning_module.state_dict()):
            checkpoint.pop("state_dict", None)  # It stays if a hook has put other weights there, such as an average.
        results = trainer.fit_loop.epoch_loop._results.values()
        return {
            "checkpoint": checkpoint,
            "loop": trainer.fit_loop.epoch_loop.state_dict(),
            "metrics": logs._callback_metrics,
            "logging": (logs._first_loop_iter, logs._current_fx),
            "meters": {name: _sums(meter) for name, meter in self._meters().items()},
            "totals": [_describe(result) for result in results if result.meta.on_epoch and not result.has_reset],
        }

    def restore(self, stored: dict[str, Any]) -> None:
        trainer, module, logs = self._trainer, self._trainer.lightning_module, self._trainer._logger_connector
        connector, loop = trainer._checkpoint_connector, trainer.fit_loop.epoch_loop
        self.recorded_epoch = stored["checkpoint"]["epoch"]
        connector._loaded_checkpoint = {"state_dict": module.state_dict()} | stored["checkpoint"]
        try:
            module.on_load_checkpoint(connector._loaded_checkpoint)
            connector.restore_datamodule()
            connector.restore_callbacks()
        finally:
            connector._loaded_checkpoint = {}
        loop.load_state_dict(stored["loop"])
        for part in (loop, loop.val_loop):  # Lightning's own way of restarting would skip or repeat hooks.
            part.on_iteration_done()
        loop._results.clear()
        for total in stored["totals"]:
            self._log_again(total)
        for name, meter in self._meters().items():
            vars(meter).update(stored["meters"].get(name, {}), _computed=None)
        logs._first_loop_iter, logs._current_fx = stored["logging"]
        logs._callback_metrics = stored["metrics"]
        self._reported = dict(stored["metrics"])

    def _meters(self) -> dict[str, Metric]:
        """Returns the module's TorchMetrics, which keep their sums out of its `state_dict()`."""
        return {name: part for name, part in self._trainer.lightning_module.named_modules() if isinstance(part, Metric)}

    def _log_again(self, total: dict[str, Any]) -> None:
        """Puts back what an epoch's mean has summed so far, on which a schedule or early stopping may depend."""
        module, options = self._trainer.lightning_module, total["options"]
        sums = total["sums"]
        value = sums["value"] if sums else module.get_submodule(options["metric_attribute"])
        outer, module._current_fx_name = module._current_fx_name, total["fx"]
        try:
            module.log(total["name"], value, batch_size=1, **options)
        finally:
            module._current_fx_name = outer
        result = self._trainer.fit_loop.epoch_loop._results[f"{total['fx']}.{total['name']}"]
        vars(result).update(sums)


def _sums(metric: Any) -> dict[str, Any]:
    return {name: getattr(metric, name) for name in (*metric._defaults, "_update_count")}


def _describe(result: Any) -> dict[str, Any]:
    meta = result.meta
    options = {name: getattr(meta, name) for name in _LOG_OPTIONS}
    options |= {"reduce_fx": meta.reduce_fx.__name__, "sync_dist": meta.sync.should}
    options["rank_zero_only"] = meta.sync.rank_zero_only
    sums = _sums(result) if result.is_tensor else {}
    return {"fx": meta.fx, "name": meta.name, "options": options, "sums": sums}


def _is_part_of(entries: dict[str, Any], whole: dict[str, Any]) -> bool:
    def address(value: Any) -> int | None:
        return value.data_ptr() if isinstance(value, torch.Tensor) and value.layout == torch.strided else None

    return all(key in whole and address(value) == address(whole[key]) for key, value in entries.items())
