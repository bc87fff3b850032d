"""A pretrained model is fine-tuned under Run, and killed at random moments."""

import multiprocessing
import os
import random
import signal
import time
from collections import Counter

import peft
import pytest
import torch
import transformers
from models import assert_same
from torch.utils.data import DataLoader

import optstate.torch

pytestmark = [
    pytest.mark.download,
    pytest.mark.skipif(not os.environ.get("OPTSTATE_LONG"), reason="starts a script some twenty times"),
    pytest.mark.timeout(1800),
]

MODEL, EPOCHS, KILLS = "sentence-transformers/all-MiniLM-L6-v2", 20, 20
ROWS = [
    (f"The {thing} {verdict}.", label)
    for thing in ("soup", "film", "road", "song")
    for verdict, label in (("was a delight", 1), ("was a misery", 0))
]


def fine_tune(lora, folder, progress):
    """Without `progress`, to which it reports each iteration, it does not use optstate."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "model")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder / "model").train()
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", lora_dropout=0.1))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=3e-3 if lora else 1e-4, fused=True)
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 4, 4 * EPOCHS)
    loader, totals = DataLoader(ROWS, 2, shuffle=True), {"losses": []}
    epochs, batches = range, iter
    if progress:
        client = optstate.local(folder / "runs")
        objects = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "totals": totals}
        run = optstate.torch.Run(client, "tuned", every=2, **objects)
        epochs, batches = run.epochs, run.batches
    for _ in epochs(EPOCHS):
        for texts, labels in batches(loader):
            loss = model(**tokenizer(list(texts), padding=True, return_tensors="pt"), labels=labels).loss
            loss.backward()
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            totals["losses"].append(loss.item())
            if progress:
                progress.send((run.step_count, client._connection.server.pid))
    torch.save(model.state_dict() | totals, folder / ("resumed.pt" if progress else "plain.pt"))


@pytest.mark.parametrize("lora", [False, True])
def test_a_fine_tune_that_is_killed_twenty_times_ends_with_the_bits_of_a_plain_one(tmp_path, lora):
    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(tmp_path / "model")
    transformers.AutoModel.from_pretrained(MODEL).save_pretrained(tmp_path / "model")
    forks = multiprocessing.get_context("forkserver")
    forks.set_forkserver_preload(["peft", "transformers.models.bert.modeling_bert", "optstate.torch"])
    chance, victims = random.Random(0), Counter()

    def start():
        reports, progress = forks.Pipe(duplex=False)
        process = forks.Process(target=fine_tune, args=(lora, tmp_path, progress))
        process.start()
        progress.close()
        return process, reports

    script, reports = start()
    killed_server = None
    for kill in range(KILLS):
        step, server = reports.recv()
        while step < 2 * kill or server == killed_server:
            step, server = reports.recv()
        time.sleep(chance.uniform(0, 0.01 if lora else 0.2))  # A random moment, not a wait.
        victim = chance.choice(["script", "server", "both"])
        victims[victim] += 1
        if victim != "script":
            killed_server = server
            os.kill(server, signal.SIGKILL)
        if victim != "server":
            script.kill()
            script.join()
            assert script.exitcode == -signal.SIGKILL
            script, reports = start()
    script.join()
    assert script.exitcode == 0
    fine_tune(lora, tmp_path, None)
    plain = torch.load(tmp_path / "plain.pt")
    assert_same(torch.load(tmp_path / "resumed.pt"), plain)
    assert sum(plain["losses"][-4:]) < sum(plain["losses"][:4]) / 2
    print(dict(victims))
