"""Steps, against PyTorch's own optimizers."""

import copy

import pytest
import torch
from models import assert_same, backward, maker, network, reference, train
from servers import interrupt_when
from torch import nn
from torch.optim import lr_scheduler

import optstate


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("SGD", {"momentum": 0}),
        ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.01}),
        ("SGD", {"momentum": 0.5, "dampening": 0.3, "maximize": True}),
        ("Adam", {"betas": (0.8, 0.9), "weight_decay": 0.1, "amsgrad": True}),
        ("Adam", {"weight_decay": 0.1, "decoupled_weight_decay": True}),
        ("AdamW", {"eps": 1e-3}),
        ("RMSprop", {"alpha": 0.9, "eps": 0.1, "momentum": 0.5, "centered": True, "weight_decay": 0.1}),
        ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.5, "maximize": True}),
    ],
)
def test_equals_pytorch(make, kind, options, dtype):
    ours, theirs = network(dtype=dtype), network(dtype=dtype)
    optimizer = make(ours.parameters(), kind, **options)
    original = getattr(torch.optim, kind)(theirs.parameters(), lr=0.1, **options)
    assert optimizer.defaults == original.defaults
    assert_same(train(ours, optimizer, range(6)), train(theirs, original, range(6)), 0 if kind == "SGD" else 1e-5)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("RMSprop", {"alpha": 0.9, "eps": 0.1, "momentum": 0.5, "centered": True}),
        ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.5}),
    ],
)
def test_state_moves_to_pytorch_and_back(make, kind, options):
    def stock(parameters, *_, **options):
        return getattr(torch.optim, kind)(parameters, lr=0.1, **options)

    ours, theirs = network(), network()
    saved = stock(ours.parameters(), **options).state_dict()
    for steps, build in ((range(2), stock), (range(2, 4), make), (range(4, 6), stock)):
        optimizer = build(ours.parameters(), kind, **options)
        optimizer.load_state_dict(saved)
        found = train(ours, optimizer, steps)
        saved = copy.deepcopy(optimizer.state_dict())
    assert_same(found, train(theirs, stock(theirs.parameters(), **options), range(6)), 1e-5)


SCHEDULERS = {
    "one cycle": lambda o: lr_scheduler.OneCycleLR(o, 0.5, total_steps=9),
    "cyclic": lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.2, step_size_up=2),
    "warm-up from 0": lambda o: lr_scheduler.LambdaLR(o, lambda step: step / 8),
    "restarts": lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 3),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("schedule", SCHEDULERS)
def test_groups_schedulers_closures_clipping_and_hooks(make, schedule):
    def run(build):
        model, calls = network(), []
        optimizer = build([{"params": model[0].parameters(), "weight_decay": 0.1}, {"params": model[2].parameters()}])
        optimizer.register_step_post_hook(lambda *_: calls.append(model[0].bias.sum().item()))
        scheduler = SCHEDULERS[schedule](optimizer)

        def closure():
            loss = backward(model, len(calls))
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            return loss

        for _ in range(8):
            with torch.no_grad():
                calls.append(optimizer.step(closure).item())
            scheduler.step()
        return calls

    assert run(make) == run(lambda groups: torch.optim.SGD(groups, lr=0.1, momentum=0.9))


@pytest.mark.parametrize("kind", ["SGD", "Adam"])
def test_missing_gradients_frozen_layers_and_added_groups(make, kind):
    options = {"lr": 0.1} | ({"momentum": 0.9, "dampening": 0.5} if kind == "SGD" else {})

    def run(build):
        model = network()
        optimizer = build(model[0].parameters(), **options)
        for step in range(8):
            model[0].weight.requires_grad_(step >= 3)
            if step == 4:
                optimizer.add_param_group({"params": model[2].parameters(), "lr": 0.05})
            backward(model, step)
            if step % 2:
                model[0].bias.grad = None
            optimizer.step()
        return model, optimizer

    ours, optimizer = run(lambda parameters, **options: make(parameters, kind, **options))
    assert_same(ours, run(getattr(torch.optim, kind))[0], 0 if kind == "SGD" else 1e-5)
    assert [optimizer.state[parameter]["step"] for parameter in ours.parameters()] == [5, 4, 4, 4]


def test_memory_layouts_are_kept(make):
    def run(build):
        torch.manual_seed(0)
        model = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
        model.bias = nn.Parameter(torch.randn(8)[::2])
        optimizer, address = build(model), model.weight.data_ptr()
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.randn(2, 3, 5, 5)).square().mean().backward()
            optimizer.step()
        assert model.weight.is_contiguous(memory_format=torch.channels_last) and model.weight.data_ptr() == address
        return model

    assert_same(run(make), run(reference))


@pytest.mark.parametrize(
    ("shape", "layout"), [((300, 257, 3, 10), torch.channels_last), ((3, 2, 2, 1, 3), torch.channels_last_3d)]
)
def test_channels_last_is_written_whole_and_any_edit_is_found(make, monkeypatch, shape, layout):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)

    def run(build):
        torch.manual_seed(0)
        model = nn.ParameterList([torch.randn(shape).contiguous(memory_format=layout)])
        optimizer = build(model)
        for row in (0, shape[0] // 2, -1):
            model[0].grad = torch.randn_like(model[0])
            optimizer.step()
            model[0].data[row, 1, 0, 0] = 5
        optimizer.step()
        return model

    assert_same(run(make), run(reference))


def test_edited_weights_are_honoured(make):
    def run(build):
        model = network()
        optimizer = build(model)
        model[0].bias.data.zero_()
        train(model, optimizer, range(2))
        model[0].weight.data[1, 2] = 5
        train(model, optimizer, range(2))
        model.load_state_dict(network(seed=1).state_dict())
        model[2].bias.data = torch.ones(4)
        return train(model, optimizer, range(2))

    assert_same(run(make), run(reference))


def test_threads_write_all_of_a_large_model_and_find_any_edit(make, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)

    def run(build):
        torch.manual_seed(0)
        model = nn.ParameterList(torch.randn(size) for size in (5, 2_500_001, 0, 700_000, 3))
        optimizer = build(model)
        for tensor, index in ((0, 0), (1, 1_066_669), (1, -1), (3, 350_000), (4, -1)):
            model[tensor].data[index] = 7
            for parameter in model:
                parameter.grad = torch.randn_like(parameter)
            optimizer.step()
        return model

    assert_same(run(make), run(reference))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_has_float32_masters(make, dtype):
    weight = nn.Parameter(torch.ones(3, dtype=dtype))
    master = nn.Parameter(torch.ones(3))
    optimizer, original = make([weight], lr=1e-4), torch.optim.SGD([master], lr=1e-4, momentum=0.9)
    for step in range(30):
        if step == 10:
            weight.data[0] = master.data[0] = 2
        weight.grad, master.grad = torch.ones_like(weight), torch.ones(3)
        optimizer.step()
        original.step()
    assert_same(optimizer.state[weight]["master"], master.data)
    assert_same(weight.data, master.data.to(dtype))
    assert weight[1] < 1


def test_an_infinite_gradient_is_skipped_by_a_scaler_and_refused_without(make):
    def run(build):
        model, scaler = network(), torch.amp.GradScaler("cpu", growth_interval=2)
        optimizer = build(model)
        for step in range(5):
            optimizer.zero_grad()
            scaler.scale(model(torch.ones(4)).square().sum() * (torch.inf if step == 2 else 0.1)).backward()
            scaler.step(optimizer)
            scaler.update()
        return model, optimizer

    model, optimizer = run(make)
    expected, _ = run(reference)
    assert optimizer.step_count == 4
    digest = optimizer.session.digest()
    model[2].bias.grad[1] = torch.inf
    with pytest.raises(optstate.NotFinite, match=r"2\.bias"):
        optimizer.step()
    assert_same(model, expected)
    assert (optimizer.session.digest(), optimizer.step_count) == (digest, 4)


def test_what_is_unsupported_is_refused_by_name(make, client, name):
    for parameters, options, message in [
        (nn.Linear(2, 2, dtype=torch.complex64), {}, "'weight' is torch.complex64"),
        (nn.Linear(2, 2, device="meta"), {}, "'weight' is on the meta"),
        (network(), {"differentiable": True}, "differentiable"),
    ]:
        with pytest.raises(optstate.Unsupported, match=message):
            make(parameters, **options)
    with pytest.raises(optstate.InvalidArgument, match="resumed"):
        make(network(), resumed=True)
    assert not client.sessions(name)
    embedding = nn.Embedding(3, 2, sparse=True)
    optimizer = make(embedding)
    embedding(torch.tensor([1])).sum().backward()
    with pytest.raises(optstate.Unsupported, match="'weight' has a sparse gradient"):
        optimizer.step()
    with pytest.raises(optstate.Unsupported, match="state_dict"):
        copy.deepcopy(optimizer)


def test_a_step_broken_off_by_ctrl_c_never_counts(direct, relay, relayed):
    model, expected = network(), network()
    optimizer, original = maker(relayed, "run")(model), reference(expected)
    train(model, optimizer, [0])
    relay.lose_replies()
    with pytest.raises(KeyboardInterrupt):
        interrupt_when(lambda: direct.info("run").step == 2)
        train(model, optimizer, [1])
    relay.cut()
    assert_same(model, train(expected, original, [0]))
    assert_same(train(model, optimizer, [2, 3]), train(expected, original, [2, 3]))
    assert optimizer.step_count == direct.info("run").step == 3


def test_reload_follows_a_rewind(make):
    model = network()
    optimizer = make(model)
    optimizer.log(loss=torch.tensor(0.5))
    train(model, optimizer, range(2))
    optimizer.session.checkpoint("two")
    optimizer.param_groups[0]["lr"] = 5
    train(model, optimizer, range(2))
    optimizer.session.rewind(step=3)
    with pytest.raises(optstate.StaleStep, match="reload"):
        optimizer.step()
    optimizer.reload(checkpoint="two")
    expected = network()
    assert_same(train(model, optimizer, [2]), train(expected, reference(expected), range(3)))
    assert optimizer.session.history()[0].metrics == {"loss": 0.5}


@pytest.mark.parametrize(("kind", "held"), [("HeavyBall", [2, 0, -1]), ("Nesterov", [1, -0.25, -0.4375])])
def test_displacement_rules_on_a_parabola(make, kind, held):
    x = nn.Parameter(torch.tensor(4.0))
    optimizer = make([x], kind, lr=0.5, momentum=0.5)
    for expected in held:
        x.grad = x.detach().clone()
        optimizer.step()
        assert x == expected
    with optimizer.true_parameters():
        assert x == (-0.125 if kind == "Nesterov" else -1)
    assert x == held[-1]


def test_an_edit_of_the_probe_starts_that_element_at_rest(make):
    x = nn.Parameter(torch.tensor([4.0, 4.0]))
    optimizer = make([x], "Nesterov", lr=0.5, momentum=0.5)
    for step in range(2):
        if step:
            x.data[1] = 8
        x.grad = x.detach().clone()
        optimizer.step()
    assert (x.tolist(), list(optimizer.session.parameters["0"])) == ([-0.25, 2], [0.5, 4])
    with optimizer.true_parameters(), pytest.raises(optstate.Error, match="true_parameters"):
        optimizer.step()


def test_groups_that_are_refused_or_removed_do_not_train(make):
    model = network()
    optimizer = make([{"params": [model[0].weight]}, {"params": [model[0].bias]}])
    with pytest.raises(optstate.Unsupported):
        optimizer.add_param_group({"params": [model[2].weight, torch.zeros(1, device="meta")]})
    optimizer.param_groups.pop()
    moved = train(model, optimizer, range(2)).state_dict()
    assert [key for key, start in network().state_dict().items() if not start.equal(moved[key])] == ["0.weight"]
