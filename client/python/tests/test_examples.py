import runpy
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from models import assert_same
from torch.utils.data import DataLoader

import optstate

EXAMPLES = Path(__file__).parents[3] / "examples"


def test_digits_has_the_bits_of_pytorch_at_every_step_though_trainer_and_server_are_killed(server, direct, relay):
    script = EXAMPLES / "pytorch" / "train.py"
    command = [sys.executable, script, "--server", relay.address, "--epochs", "3"]
    trainer = subprocess.Popen(command)
    relay.after(2_000_000, trainer.kill)
    assert trainer.wait() == -signal.SIGKILL
    assert 23 < direct.info("pytorch-digits").step < 46
    first_server = server.process
    relay.after(500_000, server.restart)
    subprocess.run(command, check=True)
    assert server.process is not first_server

    example = runpy.run_path(script)
    torch.manual_seed(0)
    model, loader = example["build_model"](), DataLoader(example["load_digits"]()[0], 64, shuffle=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, nesterov=True, weight_decay=1e-4)
    session, step = direct.open("pytorch-digits"), 0
    for _ in range(3):
        for images, labels in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
            step += 1
            state = session.state(step=step)
            stored = {key: torch.tensor(array) for key, array in (state.parameters | state.buffers).items()}
            assert_same(stored, model)
        optimizer.param_groups[0]["lr"] *= 0.8
    assert session.step_count == step == 69


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("example", "steps"), [("run", 460), ("jax", 500), ("lightning", 160), ("trainer", 60)])
def test_an_example_runs_twice(tmp_path, monkeypatch, example, steps):
    monkeypatch.chdir(tmp_path)
    with optstate.local("optstate-data") as client:
        for _ in range(2):
            runpy.run_path(str(EXAMPLES / example / "train.py"), run_name="__main__")
            assert client.info(example).step >= steps
