"""Lightning and Trainer with the one callback, killed again and again, against runs that do not use optstate."""

import os

import lightning
import pytest
import torch
import torchmetrics
import transformers
from lightning.pytorch.callbacks import EarlyStopping
from models import assert_same
from torch import nn
from torch.utils.data import DataLoader, Dataset

import optstate.lightning
import optstate.transformers

LONG = pytest.mark.skipif(not os.environ.get("OPTSTATE_LONG"), reason="set OPTSTATE_LONG=1")
pytestmark = pytest.mark.filterwarnings("ignore")


class Killed(Exception):
    pass


class Fuse:
    """Blows at a call."""

    def __init__(self, calls=-1):
        self.left, self.calls = calls, 0

    def __call__(self):
        self.calls += 1
        if self.calls == self.left:
            raise Killed


def assert_resumes(script, resume, calls=3):
    """Kills each run of a script at its third call of the fuse, until one ends. Then runs it once more."""
    expected = script([], plain := Fuse())
    for kills in range(plain.calls):  # noqa: B007
        try:
            ended = script([resume()], Fuse(calls))
            break
        except Killed:
            pass
    assert kills >= 2
    assert_same(ended, expected)
    assert_same(script([resume()], again := Fuse()), expected)
    assert again.calls == 0


class Noisy(Dataset):
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return torch.randn(4) + index / 10


class Module(lightning.LightningModule):
    def __init__(self, fuse, width=4):
        super().__init__()
        self.save_hyperparameters("width")
        self.fuse, self.mean = fuse, torchmetrics.MeanMetric()
        self.network = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.2))

    def training_step(self, batch):
        self.fuse()
        loss = (self.network(batch) - 1).square().mean()
        self.mean(loss)
        self.log("loss", loss, on_epoch=True)
        self.log("mean", self.mean, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.network(batch).mean() + self.current_epoch)

    def configure_optimizers(self):
        optimizer = torch.optim.NAdam(self.parameters(), lr=0.1)
        cycle = torch.optim.lr_scheduler.StepLR(optimizer, self.trainer.estimated_stepping_batches // 3 + 1)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0)
        return [optimizer], [{"scheduler": cycle, "interval": "step"}, {"scheduler": plateau, "monitor": "loss_epoch"}]


def fit(callbacks, fuse, *, width=4, loader=None, **options):
    lightning.seed_everything(0, verbose=False)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(accelerator="cpu", enable_checkpointing=False, callbacks=callbacks, **quiet | options)
    module = Module(fuse, width)
    trainer.fit(module, DataLoader(Noisy(), 2, shuffle=True, **loader or {}), DataLoader(Noisy(), 5))
    counts = {"step": trainer.global_step, "epoch": trainer.current_epoch}
    return module.state_dict() | counts | trainer.callback_metrics


@pytest.mark.parametrize(
    ("options", "calls"),
    [
        pytest.param({"max_epochs": 2}, 2, marks=LONG),
        ({"max_steps": 7, "accumulate_grad_batches": 2, "val_check_interval": 2}, 3),
        pytest.param({"max_epochs": 2, "loader": {"num_workers": 1, "persistent_workers": True}}, 4, marks=LONG),
    ],
)
def test_lightning(client, name, options, calls):
    def script(callbacks, fuse):
        return fit(callbacks, fuse, **options)

    assert_resumes(script, lambda: optstate.lightning.Resume(client, name, every=1), calls)


def test_lightning_that_stopped_early_stays_stopped(client, name):
    def script(callbacks, fuse):
        return fit([*callbacks, EarlyStopping("val_loss", patience=2)], fuse, max_epochs=9)

    assert_resumes(script, lambda: optstate.lightning.Resume(lambda: client, name, every=1), 5)
    history = client.open(name).history()
    assert [each.step for each in history if "val_loss" in each.metrics] == [5, 10, 15]


def test_lightning_refuses_another_script(client, name):
    fit([optstate.lightning.Resume(client, name)], Fuse(), max_epochs=1)
    with pytest.raises(optstate.ResumeMismatch, match="width was 4, not 5"):
        fit([optstate.lightning.Resume(client, name)], Fuse(), max_epochs=1, width=5)
    assert fit([optstate.lightning.Resume(client, name, override=True)], Fuse(), max_epochs=2, width=5)["step"] == 10


class Fused(transformers.TrainerCallback):
    def __init__(self, fuse):
        self.fuse = fuse

    def on_optimizer_step(self, *arguments, **objects):
        self.fuse()


def train(callbacks, fuse, directory, **options):
    transformers.set_seed(0)
    config = transformers.GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
    model, rows = (
        transformers.GPT2LMHeadModel(config),
        [{"input_ids": r, "labels": r} for r in torch.randint(16, (10, 6))],
    )
    usual = {"per_device_train_batch_size": 2, "learning_rate": 0.1, "logging_steps": 2, "save_strategy": "no"}
    arguments = transformers.TrainingArguments(directory, use_cpu=True, disable_tqdm=True, **usual | options)
    callbacks = [*callbacks, Fused(fuse)]
    trainer = transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:2], callbacks=callbacks)
    trainer.train()
    logs = [{k: v for k, v in entry.items() if "loss" in k or k == "step"} for entry in trainer.state.log_history]
    return model.state_dict() | {"logs": logs}


@pytest.mark.parametrize(
    "options",
    [
        {"num_train_epochs": 2, "gradient_accumulation_steps": 2, "eval_strategy": "epoch", "warmup_steps": 2},
        pytest.param({"max_steps": 7, "optim": "adafactor", "eval_strategy": "steps", "eval_steps": 3}, marks=LONG),
    ],
)
def test_trainer(client, name, tmp_path, options):
    def script(callbacks, fuse):
        return train(callbacks, fuse, tmp_path, **options)

    assert_resumes(script, lambda: optstate.transformers.Resume(client, name, every=1), 2)
    assert "eval_loss" in client.open(name).history()[2].metrics


def test_trainer_refuses_another_script(client, name, tmp_path):
    def script(override=False, **options):
        resume = optstate.transformers.Resume(client, name, override=override)
        train([resume], fuse := Fuse(), tmp_path, **{"max_steps": 2} | options)
        return fuse.calls

    script()
    for options in ({"learning_rate": 0.2}, {"max_grad_norm": 2}, {"max_steps": 4}):
        with pytest.raises(optstate.ResumeMismatch, match="override"):
            script(**options)
    assert script(override=True, max_steps=4) == 2
