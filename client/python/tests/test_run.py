"""optstate.torch.Run in one process. A kill is an exception, after which the script is built anew."""

import os
import signal
from contextlib import suppress

import pytest
import torch
from models import assert_same
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import optstate
from optstate.torch import Run

LONG = pytest.mark.skipif(not os.environ.get("OPTSTATE_LONG"), reason="set OPTSTATE_LONG=1")
QUICK = ("LBFGS", "SparseAdam", "Muon")
STOCK = sorted(
    name
    for name, kind in vars(torch.optim).items()
    if isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer) and kind is not torch.optim.Optimizer
)


class Killed(Exception):
    pass


class Plain:
    """The loops of a script that does not use optstate."""

    def __init__(self, **objects):
        self.epochs, self.steps, self.batches = range, range, iter

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        pass


def assert_resumes(script, client, name, iterations, **options):
    """Kills a script in each iteration in turn, and compares its end with that of a plain run."""

    def make(**objects):
        return Run(client, name, **{"every": 1} | options, **objects)

    for kill in range(1, iterations):
        left = iter(range(1, -1, -1))

        def tick(left=left):
            if not next(left):
                raise Killed

        with pytest.raises(Killed):
            script(make, tick)
        assert client.info(name).step == kill
    assert_same(script(make, lambda: None), script(Plain, lambda: None))


def data():
    return DataLoader(TensorDataset(torch.randint(5, (8, 3)), torch.randn(8, 3, 2)), 4, shuffle=True)


class Signum(torch.optim.Optimizer):
    """Keeps state where third parties do: a count in its group, a list in its state, and an attribute."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1, "k": 0})
        self.scale = 1.0

    @torch.no_grad()
    def step(self, closure):
        with torch.enable_grad():
            closure()
        self.scale *= 0.9
        for group in self.param_groups:
            group["k"] += 1
            for parameter in group["params"]:
                history = self.state[parameter].setdefault("history", [])
                history.append(parameter.grad.clone())
                parameter.sub_(sum(history).sign(), alpha=self.scale * group["lr"] / group["k"])


def optimizer_for(kind, parameters):
    if kind == "sparse SGD":
        return torch.optim.SGD(parameters, lr=0.1, momentum=0.9)
    if kind == "fused AdamW":
        return torch.optim.AdamW(parameters, fused=True, amsgrad=True)
    options = {"SGD": {"momentum": 0.9}, "LBFGS": {"max_iter": 2, "history_size": 3}}.get(kind, {})
    return Signum(parameters) if kind == "Signum" else getattr(torch.optim, kind)(parameters, lr=0.1, **options)


@pytest.mark.parametrize(
    "kind",
    [
        *(pytest.param(kind, marks=() if kind in QUICK else LONG) for kind in STOCK),
        "sparse SGD",
        "fused AdamW",
        "Signum",
    ],
)
def test_every_optimizer_ends_with_the_same_bits(client, name, kind):
    def script(make, tick):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(5, 2, sparse="parse" in kind), nn.Dropout(0.2))
        if "parse" not in kind:
            model.append(nn.Linear(2, 2, bias=False))
        optimizer, loader = optimizer_for(kind, model.parameters()), data()
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        with make(model=model, optimizer=optimizer, scheduler=scheduler) as run:
            for _ in run.epochs(2):
                for tokens, targets in run.batches(loader):

                    def closure(tokens=tokens, targets=targets):
                        optimizer.zero_grad()
                        loss = (model(tokens) - targets).square().mean()
                        loss.backward()
                        return loss

                    optimizer.step(closure)
                    tick()
                scheduler.step()
        return model

    assert set(QUICK) < set(STOCK)
    assert_resumes(script, client, name, 4)


@LONG
def test_two_models_a_scaler_and_compiled_code(client, name):
    def script(make, tick):
        torch.manual_seed(0)
        maker = nn.Sequential(nn.Conv2d(2, 2, 2), nn.BatchNorm2d(2)).to(memory_format=torch.channels_last)
        judge = nn.Sequential(nn.Flatten(), nn.Linear(8, 1, dtype=torch.float32))
        optimizers = torch.optim.Adam(maker.parameters(), fused=True), torch.optim.RMSprop(judge.parameters())
        scaler, compiled = torch.amp.GradScaler("cpu", growth_interval=2), torch.compile(judge, backend="eager")
        totals = {"spectrum": torch.zeros(20, dtype=torch.complex128)}
        objects = {"first": optimizers[0], "second": optimizers[1], "scaler": scaler, "totals": totals}
        with make(maker=maker, judge=compiled, **objects) as run:
            for step in run.steps(4):
                loss = compiled(maker(torch.randn(4, 2, 3, 3))).square().mean()
                scaler.scale(loss * (float("inf") if step == 1 else 1)).backward()
                for optimizer in optimizers:
                    scaler.step(optimizer)
                    optimizer.zero_grad()
                scaler.update()
                totals["spectrum"] += 1j * loss.item()
                tick()
        return maker.state_dict() | judge.state_dict() | totals | {"scale": scaler.get_scale()}

    assert_resumes(script, client, name, 4)


def counting(client, name, size=4, **options):
    """Returns a run whose iteration is `step()`, which adds one to every weight."""
    model = nn.ParameterDict({"w": torch.zeros(size)})
    optimizer = torch.optim.SGD(model.parameters(), lr=1)

    def step():
        model["w"].grad = -torch.ones(size)
        optimizer.step()

    return Run(client, name, model=model, optimizer=optimizer, **options), model["w"], step


def test_a_save_holds_its_iteration_whatever_the_next_one_does(server, direct, name):
    run, weights, step = counting(direct, name, size=3_000_000, every=1)
    server.process.send_signal(signal.SIGSTOP)
    step()
    run.commit()
    weights.data.fill_(7)
    assert (run.step_count, run.durable_step) == (1, 0)
    server.process.send_signal(signal.SIGCONT)
    with suppress(Killed), run:
        raise Killed
    assert run.durable_step == 1
    assert counting(direct, name, size=3_000_000)[1].unique().tolist() == [1]


def test_every_n_the_loops_end_and_logged_numbers(client, name, caplog):
    run, _, step = counting(client, name, every=3)
    for index in run.steps(7):
        step()
        run.log(index=torch.tensor(index))
    assert run.durable_step == 7
    run.log(final=1)
    run.close()
    assert [run.session.state(step=saved).parameters["w"][0] for saved in (3, 6, 7)] == [3, 6, 7]
    with pytest.raises(optstate.StepNotKept):
        run.session.state(step=4)
    assert [each.metrics for each in run.session.history()] == [{"index": k} for k in range(6)] + [
        {"index": 6, "final": 1}
    ]
    with pytest.raises(optstate.Error, match="closed"):
        run.commit()
    assert list(counting(client, name)[0].steps(8)) == [7]
    assert f"resuming {name!r} at step 7" in caplog.text
    with pytest.raises(optstate.SessionExists):
        counting(client, name, resume=False)


def test_flush_saves_only_an_iteration_that_has_ended(client, name):
    run, _, step = counting(client, name, every=100)
    step()
    run.commit()
    run.flush()
    assert run.durable_step == 1
    step()
    run.commit()
    step()
    run.close()
    assert counting(client, name)[1][0] == run.durable_step == 1


def test_checkpoint_break_and_reload(client, name):
    run, weights, step = counting(client, name, every=100)
    for index in run.steps(10):
        step()
        if index == 2:
            run.checkpoint("third")
        if index == 5:
            break
    run.commit()
    assert run.durable_step == 6
    run.reload(checkpoint="third")
    assert (run.step_count, run.durable_step, weights[0]) == (3, 3, 3)
    assert [step() for _ in run.steps(5)] == [None] * 2
    assert counting(client, name)[1][0] == 5


@pytest.mark.parametrize("evaluates_first", [False, True])
def test_the_best_has_the_weights_that_were_evaluated_and_resume_has_the_latest(
    client, name, tmp_path, evaluates_first
):
    run, weights, step = counting(client, name, every=100, keep_best={"distance": "min"})
    with suppress(Killed), run:
        for index in run.steps(9):
            if index == 6:
                raise Killed
            if not evaluates_first:
                step()
            run.log(distance=(weights[0] - 3).abs())
            if evaluates_first:
                step()
    run.session.export(tmp_path / "best", checkpoint="best.distance", weights="model")
    assert load_file(tmp_path / "best")["w"][0] == 3
    run, weights, _ = counting(client, name)
    assert weights[0] == run.step_count == 3 + evaluates_first
    run.reload(checkpoint="best.distance")
    assert weights[0] == 3


def test_a_failed_save_is_an_error_at_the_next_commit(client, name):
    run, _, step = counting(client, name, every=2)
    client.open(name).save({})
    with pytest.raises(optstate.StaleStep) as caught:
        for _ in run.steps(9):
            step()
            run._saver.wait()
    assert run.step_count == 3
    assert "save of step 2 failed" in caught.value.__notes__[0]


def test_saves_go_on_when_the_local_server_is_killed(tmp_path, name):
    with optstate.local(tmp_path) as client:
        run, _, step = counting(client, name, size=1_000_000, every=1)
        for index in run.steps(4):
            step()
            if index in (1, 2):
                os.kill(client._connection.server.pid, signal.SIGKILL)
        assert counting(client, name, size=1_000_000)[1].unique().tolist() == [4]


def test_a_frozen_base_is_stored_once_even_across_a_resume(client, name):
    sizes = []
    for total in (1, 3, 5):
        torch.manual_seed(0)
        run, _, step = counting(client, name, every=1, base=nn.Linear(1000, 1000).requires_grad_(False))
        for _ in run.steps(total):
            step()
        sizes.append(client.info(name).stored_bytes)
    assert sizes[0] > 4_000_000 > 10 * (sizes[2] - sizes[0])


def test_a_fork_with_a_new_rate_trains_at_it(client, name):
    run, _, step = counting(client, name)
    for _ in run.steps(2):
        step()
    run.session.fork(name + "-fork", lr=0.5)
    for total in (3, 4):
        run, weights, step = counting(client, name + "-fork")
        for _ in run.steps(total):
            step()
    assert weights[0] == 3


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"every": 0}, "every is 0"),
        ({"every": 1.5}, "whole number"),
        ({"overhead": 2}, "overhead is 2"),
        ({"overhead": float("nan")}, "overhead is nan"),
        ({"overhead": 0.1, "every": 1}, "not both"),
        ({"resume": "harness"}, "True or False"),
        ({"keep_best": {"loss": "low"}}, "min"),
        ({"overheat": 0.1}, "overheat"),
    ],
)
def test_a_wrong_argument_is_named(client, name, options, cause):
    with pytest.raises(optstate.InvalidArgument, match=cause):
        counting(client, name, **options)


def test_a_session_of_another_kind_is_refused(client, name):
    client.create(name, {"w": [0.0]}, rule="sgd", lr=1)
    with pytest.raises(optstate.ResumeMismatch, match="sgd"):
        counting(client, name)
    with pytest.raises(optstate.InvalidArgument, match=r"optstate\.local"):
        counting("runs", name)
