"""Lightning and Hugging Face's Trainer, resumed from their own checkpoints while the server is further on."""

import lightning
import pytest
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from models import assert_same, network, reference

import optstate.torch

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


class Module(lightning.LightningModule):
    def __init__(self, build, seed):
        super().__init__()
        self.network, self.build = network(seed), build

    def training_step(self, batch):
        return (self.network(batch) - 1).square().mean()

    def configure_optimizers(self):
        optimizer = self.build(self)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.2, total_steps=12)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def fit(build, directory, epochs, checkpoint=None, **options):
    module = Module(build, seed=1 if checkpoint else 0)
    batches = list(torch.randn(6, 8, 4, generator=torch.Generator().manual_seed(0)))
    lightning.Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        callbacks=[ModelCheckpoint(directory, "{epoch}", save_top_k=-1)],
        accumulate_grad_batches=2,
        gradient_clip_val=1,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    ).fit(module, torch.utils.data.DataLoader(batches, None), ckpt_path=checkpoint)
    return module


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_lightning(make, client, name, tmp_path, precision):
    def ours(module):
        return make(module, resume="harness")

    fit(ours, tmp_path, 3, precision=precision)
    resumed = fit(ours, tmp_path, 4, tmp_path / "epoch=1.ckpt", precision=precision)
    assert_same(resumed, fit(reference, tmp_path / "reference", 4, precision=precision))
    assert client.info(name).step == 12
    with pytest.raises(optstate.ResumeMismatch, match="harness"):
        fit(lambda module: make(module, resume=True), tmp_path, 4, tmp_path / "epoch=1.ckpt", precision=precision)


def run_trainer(kind, options, directory, checkpoint=None):
    transformers.set_seed(0)
    config = transformers.GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config)
    arguments = transformers.TrainingArguments(
        directory, max_steps=8, save_steps=3, warmup_steps=2, weight_decay=0.1, use_cpu=True, disable_tqdm=True
    )
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(16, (40, 6))]
    options = {"lr": 0.1, "momentum": 0.9, **options}
    trainer = transformers.Trainer(model, arguments, train_dataset=rows, optimizer_cls_and_kwargs=(kind, options))
    trainer.train(resume_from_checkpoint=checkpoint and str(directory / checkpoint))
    return model


def test_trainer(client, name, tmp_path):
    ours = {"client": client, "session": name, "resume": "harness"}
    expected = run_trainer(torch.optim.SGD, {}, tmp_path / "reference")
    assert_same(run_trainer(optstate.torch.SGD, ours, tmp_path), expected)
    assert_same(run_trainer(optstate.torch.SGD, ours, tmp_path, "checkpoint-3"), expected)
    assert client.info(name).step == 8
    with pytest.raises(optstate.ResumeMismatch, match="harness"):
        run_trainer(optstate.torch.SGD, ours | {"resume": True}, tmp_path, "checkpoint-3")


@pytest.mark.download
def test_fine_tuning_distilgpt2_agrees_with_pytorch(client, name):
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tokens = tokenizer("A heavy ball rolls past the bottom of the valley before it comes to rest.", return_tensors="pt")
    twins = {key: parameter.detach().clone() for key, parameter in model.named_parameters()}
    original = torch.optim.AdamW(twins.values(), lr=1e-4)
    losses = []
    for _ in range(2):
        optimizer = optstate.torch.AdamW(model.named_parameters(), lr=1e-4, client=client, session=name, resume=True)
        for _ in range(2):
            optimizer.zero_grad()
            loss = model(**tokens, labels=tokens.input_ids).loss
            loss.backward()
            losses.append(loss.item())
            for key, parameter in model.named_parameters():
                twins[key].grad = parameter.grad
            optimizer.step()
            original.step()
    torch.testing.assert_close(dict(model.named_parameters()), twins, rtol=1e-6, atol=1e-8)
    assert model.lm_head.weight is model.transformer.wte.weight
    assert (client.info(name).parameter_count, optimizer.step_count) == (81_912_576, 4)
    assert losses[-1] < losses[0] / 2
    client.delete(name)
