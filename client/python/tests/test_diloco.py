import copy
import logging
import math

import pytest
import torch
from diloco_workers import PLAIN, push, scalar
from models import assert_same, backward, network, train
from servers import interrupt_when, wait_until
from torch import nn

import optstate


def test_the_outer_step_is_nesterov_with_the_papers_values(join):
    model = scalar()
    opt = join(model)
    # Each round's difference is 2. v is 2 and then 3.8, and the moves are 0.7 × (2 + 0.9 v).
    assert [push(model, opt, 10) for _ in range(4)] == pytest.approx([-1, -2.66, -3.66, -6.454])
    assert (opt.round, opt.local_steps, opt.counted) == (2, 0, True)


def test_a_new_worker_takes_the_weights_and_the_outer_momentum(join):
    model = scalar()
    opt = join(model, every=1)
    opt.extra = {"shard": (3, 4)}
    push(model, opt, 20)
    model = scalar(99.0)
    heir = join(model, every=1)
    assert (heir.round, heir.extra, heir.takeover.counted_step) == (1, {"shard": (3, 4)}, 1)
    assert push(model, heir, 20) == pytest.approx(-6.454)
    with pytest.raises(optstate.Displaced):
        opt.sync()


@pytest.mark.parametrize("kind", ["AdamW", "Adafactor", "RMSprop", "LBFGS"])
@pytest.mark.parametrize("schedule_inner", [False, True])
@pytest.mark.filterwarnings("error")
def test_any_inner_optimizer_keeps_its_state_and_schedule(join, kind, schedule_inner):
    def run(wrap):
        model = network(dtype=torch.float64)
        inner = getattr(torch.optim, kind)(model.parameters(), lr=0.01)
        opt = wrap(model, inner)
        scheduler = torch.optim.lr_scheduler.StepLR(inner if schedule_inner else opt, 2, 0.5)
        for step in range(5):
            opt.load_state_dict(opt.state_dict())
            assert opt.step(lambda step=step: backward(model, step)) > 0
            scheduler.step()
        assert opt.param_groups[0]["lr"] == 0.0025
        return model

    assert_same(run(lambda model, inner: join(model, inner=inner, **PLAIN)), run(lambda _, inner: inner), 1e-9)


@pytest.mark.parametrize("unscale", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_a_step_that_the_scaler_skips_still_counts_towards_the_round(join, unscale, fused):
    def run(wrap):
        model, scaler = scalar(1.0), torch.amp.GradScaler("cpu")
        opt = wrap(model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5, fused=fused))
        for factor in (1, math.inf, 2, 3):
            opt.zero_grad()
            scaler.scale(factor * model["w"].square()).backward()
            if unscale:
                scaler.unscale_(opt)
            scaler.step(opt)
            scaler.update()
        return model, opt

    model, opt = run(lambda model, inner: join(model, inner=inner, **PLAIN))
    assert_same(model, run(lambda _, inner: inner)[0], 1e-6)
    assert (opt.round, opt.local_steps) == (2, 0)


def test_a_failed_round_leaves_no_scale_behind(join):
    model, scaler = scalar(), torch.amp.GradScaler("cpu")
    opt = join(model, every=1, **PLAIN)

    def step():
        opt.zero_grad()
        scaler.scale(10 * model["w"]).backward()
        try:
            scaler.step(opt)
        finally:
            scaler.update()

    opt.weight = 0
    with pytest.raises(optstate.InvalidArgument, match="weight"):
        step()
    opt.weight = 1
    step()
    assert (opt.round, opt.session.parameters["w"]) == (1, -2)


def test_running_statistics_are_averaged_and_never_overshoot(join, background):
    models = [nn.BatchNorm1d(1), nn.BatchNorm1d(1)]
    for model in models:
        model.register_buffer("cache", torch.zeros(1), persistent=False)
    a, b = (join(model, worker, workers=2) for model, worker in zip(models, "ab", strict=True))
    for round in range(1, 4):
        for index, model in enumerate(models):
            model.running_var = torch.tensor([0.01])
            model.running_mean.fill_(index)
            model.num_batches_tracked += 5 + index
            model.cache.fill_(index)
        pending = background(a.sync)
        b.sync()
        pending.result()
        for index, model in enumerate(models):
            expected = [torch.tensor([0.5]), torch.tensor([0.01]), torch.tensor(6 * round), torch.tensor([1.0 * index])]
            assert_same(list(model.buffers()), expected)


@pytest.mark.parametrize("wire", [None, "bfloat16"])
def test_rounding_to_half_precision_is_not_taken_for_training(join, wire):
    model = scalar(1.0, torch.float32 if wire else torch.bfloat16)
    opt = join(model, every=1, lr=2**-10, momentum=0, wire=wire)
    push(model, opt, 5)
    for _ in range(3):
        assert push(model, opt, 0) == 1
    assert opt.session.state().parameters["w"] == 1 - 2**-11


def test_it_shares_what_can_be_trained_under_plain_names(join):
    model = nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in range(5)))
    model[1].weight = model[0].weight
    model[2:4].requires_grad_(False)
    inner = torch.optim.SGD([model[0].weight, model[2].weight], lr=0.1)
    opt = join(torch.compile(model, backend="eager"), inner=inner)
    assert list(opt.session.parameters) == ["0.weight", "2.weight", "4.weight"]
    opt.sync()
    assert model[1].weight is model[0].weight
    opt.add_param_group({"params": [model[3].weight]})
    with pytest.raises(optstate.Unsupported, match=r"'3\.weight'"):
        opt.sync()


def test_weights_loaded_over_the_sessions_are_refused(join):
    model = network()
    opt = join(model)
    model.load_state_dict(network(seed=1).state_dict())
    with pytest.raises(optstate.ResumeMismatch, match="load weights before"):
        train(model, opt, range(1))
    opt.reload()
    assert_same(model, network())
    train(model, opt, range(2))
    assert opt.round == 1


def test_edits_during_training_are_part_of_the_contribution(join):
    model = nn.Embedding.from_pretrained(torch.tensor([[4.0], [4.0]]), freeze=False, max_norm=1)
    opt = join(model, every=None, **PLAIN)
    model(torch.tensor(0))
    opt.step()
    model.weight.data[1] = 7
    opt.sync()
    assert opt.session.parameters["weight"].ravel() == pytest.approx([1, 7])


def test_a_late_worker_is_told_and_catches_up(join, caplog):
    fast, slow = scalar(), scalar()
    a, b = (join(model, worker, workers=2, quorum=1, every=1, **PLAIN) for model, worker in ((fast, "a"), (slow, "b")))
    push(fast, a, 10)
    push(fast, a, 10)
    assert (push(slow, b, 1000), b.round, b.counted) == (-2, 2, False)
    assert "'b' was late for round 1, so its 1 steps did not count" in caplog.text
    assert (push(slow, b, 10), b.counted) == (-3, True)


def test_asynchronous_workers_add_their_progress(join):
    first, second = scalar(), scalar()
    options = {"workers": 2, "quorum": 1, "max_staleness": 4, "every": 1, **PLAIN}
    a, b = join(first, "a", **options), join(second, "b", **options)
    assert [push(first, a, 10), push(second, b, 20), push(first, a, 40)] == [-1, -3, -7]


def test_a_diverged_worker_harms_nobody_and_can_start_over(join, background, caplog):
    caplog.set_level(logging.INFO, "optstate")
    good, bad = scalar(), scalar()
    a, b = (join(model, worker, workers=2, every=1, **PLAIN) for model, worker in ((good, "a"), (bad, "b")))
    pending = background(push, good, a, 10)
    wait_until(lambda: "worker 'a' waits in round 1 for b" in caplog.text)
    with pytest.raises(optstate.NotFinite, match='worker "b"'):
        push(bad, b, math.nan)
    b.reload()
    assert (push(bad, b, 30), pending.result()) == (-2, -2)


@pytest.mark.parametrize("closes_meanwhile", [False, True])
def test_an_interrupted_round_counts_once(client, name, join, background, closes_meanwhile):
    first, second = scalar(), scalar()
    a, b = (join(model, worker, workers=2, every=1, **PLAIN) for model, worker in ((first, "a"), (second, "b")))
    with pytest.raises(KeyboardInterrupt):
        interrupt_when(lambda: client.info(name).round.contributed)
        push(first, a, 10)
    assert (first["w"].item(), a.round, a.local_steps) == (-1, 0, 1)
    if closes_meanwhile:
        push(second, b, 30)
        a.sync()
    else:
        assert a.session.step_count == 0
        pending = background(a.sync)
        push(second, b, 30)
        pending.result()
    assert (first["w"].item(), second["w"].item(), a.round, a.counted) == (-2, -2, 1, True)


def test_a_worker_follows_a_rewind_by_its_own_handle(join):
    model = scalar()
    opt = join(model, every=1, **PLAIN)
    opt.extra = "after round 1"
    push(model, opt, 10)
    opt.session.rewind(step=0)
    assert (push(model, opt, 10), opt.round, opt.counted, opt.extra) == (0, 0, False, None)
    assert (push(model, opt, 30), opt.round, opt.counted) == (-3, 1, True)


def test_outer_changes_and_metrics_are_kept(join):
    model = scalar()
    opt = join(model, every=1, **PLAIN)
    opt.outer["lr"] = 0.5
    opt.log(loss=torch.tensor(3.0, requires_grad=True))
    assert push(model, opt, 10) == -0.5
    heir = join(model, every=1, **PLAIN)
    assert (heir.outer["lr"], push(model, heir, 10)) == (0.5, -1)
    assert [step.metrics for step in heir.session.history()] == [{"loss": 3}, {}]


def test_a_worker_that_closes_is_not_waited_for(join):
    options = {"workers": 2, "quorum": 1, "deadline": 600, "every": 1, **PLAIN}
    with join(scalar(), "b", **options):
        model = scalar()
        opt = join(model, **options)
    assert push(model, opt, 10) == -1


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"every": 0}, "every"),
        ({"every": 2.5}, "every"),
        ({"weight": 0}, "weight"),
        ({"weight": math.nan}, "weight"),
        ({"worker": None}, "worker"),
        ({"worker": "a b"}, "worker"),
        ({"workers": None}, "workers"),
        ({"seconds": 1}, "not both"),
        ({"every": None, "seconds": -1}, "seconds"),
        ({"fragments": 3}, "only every=2"),
        ({"fragments": 2, "overlap": 1}, "at most 0"),
        ({"every": None, "overlap": 1}, "overlap needs"),
        ({"mix": 1}, "mix"),
        ({"wait_for": 0}, "wait_for"),
        ({"aggregate": "mode"}, "'mean', 'median' or 'trimmed'"),
        ({"quorum": 2}, "quorum"),
        ({"client": "127.0.0.1:7420"}, "client"),
        ({"inner": torch.optim.SGD}, "optimizer"),
        ({"inner": torch.optim.SGD(scalar().parameters())}, "not the model's"),
        ({"outer_lr": 1}, "outer_lr"),
    ],
)
def test_bad_arguments_are_named(join, options, words):
    with pytest.raises(optstate.InvalidArgument, match=words):
        join(scalar(), **options)
    assert join(scalar()).round == 0


def test_a_worker_that_disagrees_with_the_session_is_told(join):
    opt = join(network())
    model = network(seed=1)
    with pytest.raises(optstate.ResumeMismatch, match="lr"):
        join(model, "b", lr=0.5)
    with pytest.raises(optstate.SessionExists):
        join(model, "b", resume=False)
    with pytest.raises(optstate.ResumeMismatch, match='"w"'):
        join(scalar(), "b")
    assert_same(model, network(seed=1))
    with pytest.raises(optstate.Unsupported, match="state_dict"):
        copy.deepcopy(opt)


def test_lightning_trains_through_it(join, tmp_path):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.w = nn.Parameter(torch.tensor(0.0))

        def training_step(self, batch):
            return batch * self.w

        def configure_optimizers(self):
            return join(self)

    module, quiet = Module(), {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, default_root_dir=tmp_path, **quiet)
    trainer.fit(module, torch.utils.data.DataLoader([torch.tensor(10.0)] * 4, None))
    assert module.w.item() == pytest.approx(-6.454)
