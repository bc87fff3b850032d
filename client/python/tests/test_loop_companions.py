"""The libraries that scripts bring along."""

import accelerate
import lightning
import pytest
import safetensors.torch
import torch
import transformers
from lightning.pytorch.callbacks import BaseFinetuning, ModelCheckpoint
from lightning.pytorch.tuner import Tuner
from recipes import Lookahead
from scripts import ROWS, WAYS, Server, assert_same, check, network, quick_searches, shuffled, train  # noqa: F401
from torch import nn

import optstate.torch

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
both = pytest.mark.parametrize("kind", WAYS)


@both
@pytest.mark.parametrize(("accumulates", "seedable"), [(1, False), (2, True)])
def test_accelerate(client, name, kind, accumulates, seedable):
    def script(way):
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        accelerate.state.GradientState._reset_state()
        configuration = accelerate.DataLoaderConfiguration(use_seedable_sampler=seedable)
        accelerator = accelerate.Accelerator(
            cpu=True, gradient_accumulation_steps=accumulates, dataloader_config=configuration
        )
        model = network(nn.BatchNorm1d(6))
        optimizer = way.sgd(model)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        loader = shuffled(collate_fn=lambda rows: torch.stack(rows) + torch.randn(()))
        model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)
        loop = way.keep(optimizer, model=model, scheduler=scheduler)
        assert type(way) is not Server or loop is optimizer
        for epoch in loop.epochs(3):
            for batch in loop.batches(loader):
                with accelerator.accumulate(model):
                    accelerator.backward((model(batch) - 1).square().mean())
                    optimizer.step()
                    way.may_die(epoch, loop.batch)
                    scheduler.step()
                    optimizer.zero_grad()
            way.may_die(epoch)
        return model

    check(script, kind, client, name)


class SlowWeights:
    """A Lookahead that is no Optimizer, and keeps its weights in a list."""

    def __init__(self, optimizer):
        self.optimizer, self.count = optimizer, 0
        self.slow = [parameter.detach().clone() for parameter in optimizer.param_groups[0]["params"]]

    def step(self):
        self.optimizer.step()
        self.count += 1
        for slow, fast in zip(self.slow, self.optimizer.param_groups[0]["params"], strict=True):
            if self.count % 3 == 0:
                fast.data.copy_(slow.lerp_(fast.data, 0.5))

    def zero_grad(self):
        self.optimizer.zero_grad()


@both
@pytest.mark.parametrize("wrapper", [Lookahead, SlowWeights])
def test_a_wrapper_and_a_lazy_module(client, name, kind, wrapper):
    def script(way):
        model = network(nn.LazyLinear(6), nn.LazyBatchNorm1d()) if wrapper is Lookahead else network()
        optimizer = wrapper(way.sgd(model))
        for step in way.keep(optimizer, model=model).steps(6):
            train(model, optimizer, ROWS)
            way.may_die(step)
        return model

    check(script, kind, client, name)


class Module(lightning.LightningModule):
    def __init__(self, build):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head, self.build, self.lr = nn.Linear(4, 4), nn.Linear(4, 1), build, 0.1

    def training_step(self, batch):
        return (self.head(self.body(batch).tanh()) - 1).square().mean()

    def train_dataloader(self):
        return torch.utils.data.DataLoader(ROWS, 4)

    def configure_optimizers(self):
        return self.build([pair for pair in self.named_parameters() if pair[1].requires_grad], lr=self.lr)


class Thaw(BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.body)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.body, optimizer)


def trainer(directory, epochs, *callbacks):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    callbacks = [*callbacks, ModelCheckpoint(directory, "{epoch}", save_top_k=-1)]
    return lightning.Trainer(
        accelerator="cpu", max_epochs=epochs, default_root_dir=directory, callbacks=callbacks, **quiet
    )


def stock(parameters, lr):
    return torch.optim.SGD([parameter for _, parameter in parameters], lr=lr, momentum=0.9)


def test_lightning_finds_a_rate_and_then_fits(make, tmp_path):
    def tune(build):
        module, fitter = Module(build), trainer(tmp_path, 12)
        Tuner(fitter).lr_find(module, min_lr=1e-4, max_lr=0.5, num_training=16, early_stop_threshold=None)
        assert module.lr != 0.1
        fitter.fit(module)
        return module

    expected = tune(stock)
    for _ in range(2):
        assert_same(tune(lambda parameters, lr: make(parameters, lr=lr, resume="harness")), expected)


@pytest.mark.parametrize("epoch", [0, 1])
def test_lightning_thaws_a_layer_and_resumes(make, tmp_path, epoch):
    def fit(build, directory, checkpoint=None):
        module = Module(build)
        trainer(directory, 3, Thaw()).fit(module, ckpt_path=checkpoint)
        return module

    def ours(parameters, lr):
        return make(parameters, lr=lr, resume="harness")

    assert_same(fit(ours, tmp_path), fit(stock, tmp_path / "stock"))
    expected = fit(stock, tmp_path / "stock", tmp_path / "stock" / f"epoch={epoch}.ckpt")
    assert_same(fit(ours, tmp_path, tmp_path / f"epoch={epoch}.ckpt"), expected)


def test_the_trainers_rate_is_taken_when_the_options_have_none(client, name, tmp_path):
    arguments = transformers.TrainingArguments(tmp_path, learning_rate=5e-5, use_cpu=True)
    options = (optstate.torch.AdamW, {"client": client, "session": name, "resume": "harness"})
    harness = transformers.Trainer(network(), arguments, optimizer_cls_and_kwargs=options)
    harness.create_optimizer()
    assert [group["lr"] for group in harness.optimizer.param_groups] == [5e-5, 5e-5]


def pretrained(seed):
    torch.manual_seed(seed)
    model = network(nn.BatchNorm1d(6))
    model[1].running_mean.normal_()
    model.register_buffer("position_ids", torch.arange(4), persistent=False)
    model[0].requires_grad_(False)
    return model


@pytest.mark.parametrize("loop", ["steps", "attach", "none"])
def test_an_imported_model_trains_in_part_and_resumes(client, make, name, tmp_path, loop):
    expected = pretrained(1).eval()
    safetensors.torch.save_file({**expected.state_dict(), "position_ids": torch.arange(4)}, tmp_path / "weights")
    client.import_file(name, tmp_path / "weights", rule="sgd", velocity="zero", lr=0.1, momentum=0.9)
    for total in (2, 4):
        model = pretrained(total).eval()
        groups = [{"params": model[1].named_parameters("1")}, {"params": model[-1].named_parameters("4")}]
        optimizer = make(groups, resume=True)
        if loop == "attach":
            optimizer.attach(model)
        for _ in range(optimizer.step_count, total) if loop == "none" else optimizer.steps(total):
            train(model, optimizer, ROWS)
    original = torch.optim.SGD(expected.parameters(), 0.1, 0.9)
    for _ in range(4):
        train(expected, original, ROWS)
    assert_same(model, expected)


def test_an_imported_tensor_that_the_model_lacks_is_named(client, make, name, tmp_path):
    model = network()
    safetensors.torch.save_file({**model.state_dict(), "pooler.weight": torch.ones(2)}, tmp_path / "weights")
    client.import_file(name, tmp_path / "weights", rule="sgd", velocity="zero", lr=0.1, momentum=0.9)
    with pytest.raises(optstate.ResumeMismatch, match=r"'pooler\.weight', which the model lacks"):
        train(model, make(model, resume=True), ROWS)
    optimizer = make(model, resume=True)
    optimizer.attach(model, exclude=["pooler.*"])
    assert [train(model, optimizer, ROWS) for _ in optimizer.steps(2)] and not optimizer.session.buffers


@pytest.mark.download
def test_all_minilm_is_imported_and_trained(client, name):
    from huggingface_hub import hf_hub_download

    source = "sentence-transformers/all-MiniLM-L6-v2"
    client.import_file(name, hf_hub_download(source, "model.safetensors"), rule="sgd", velocity="zero", lr=1e-3)
    expected, tokens = transformers.AutoModel.from_pretrained(source), torch.arange(1000, 1016).reshape(2, 8)

    def step(model, optimizer):
        optimizer.zero_grad()
        model(tokens).pooler_output.square().mean().backward()
        optimizer.step()

    for total in (1, 2):
        model = transformers.AutoModel.from_config(expected.config).eval()
        optimizer = optstate.torch.SGD(model.named_parameters(), lr=1e-3, client=client, session=name, resume=True)
        for _ in optimizer.steps(total):
            step(model, optimizer)
        step(expected, torch.optim.SGD(expected.parameters(), lr=1e-3))
    assert_same(model, expected)
    client.delete(name)


@both
def test_an_optimizer_that_took_over_in_an_earlier_epoch_is_named(client, name, kind):
    def script(way):
        model = network()
        optimizer = first = way.sgd(model)
        loop, loader = way.keep(first, model=model), shuffled()
        for epoch in loop.epochs(3):
            if epoch == 1:
                optimizer = torch.optim.Adam(model.parameters())
            for batch in loop.batches(loader):
                train(model, optimizer, batch)
                way.may_die(epoch, loop.batch)
            if epoch == 1 and hasattr(loop, "checkpoint"):
                loop.checkpoint("switched", replace=True)
        return model

    check(script, kind, client, name, [(1, 2)])
    with pytest.raises(optstate.ResumeMismatch, match="Adam optimizer"):
        check(script, kind, client, name + "-later", [(2, 1)])
