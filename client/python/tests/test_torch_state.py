"""state_dict, load_state_dict and resume="harness"."""

import io

import pytest
import torch
from models import assert_same, network, reference, train
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

import optstate


def saved(*objects):
    """Returns state_dicts as they come back from a file."""
    file = io.BytesIO()
    torch.save([x.state_dict() for x in objects], file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@pytest.mark.parametrize("model_first", [True, False])
@pytest.mark.parametrize(
    ("kind", "options"), [("SGD", {"momentum": 0.9, "dampening": 0.5}), ("AdamW", {"amsgrad": True})]
)
def test_state_passes_to_and_from_pytorch(make, kind, options, model_first):
    def theirs(model, lr):
        return getattr(torch.optim, kind)(model.parameters(), lr=lr, **options)

    model = network()
    optimizer = theirs(model, 0.05)
    train(model, optimizer, range(3))
    for build, steps in ((lambda m, lr: make(m, kind, lr=lr, **options), range(3, 6)), (theirs, range(6, 9))):
        states = saved(model, optimizer)
        model = network(seed=steps[0])
        optimizer = build(model, 1.0)
        train(model, optimizer, [99])
        for target, state in list(zip((model, optimizer), states, strict=True))[:: 1 if model_first else -1]:
            target.load_state_dict(state)
        train(model, optimizer, steps)
    expected = network()
    assert_same(model, train(expected, theirs(expected, 0.05), range(9)), 0 if kind == "SGD" else 1e-5)


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [("SGD", torch.float32), ("Adam", torch.bfloat16), ("Nesterov", torch.float32), ("Nesterov", torch.bfloat16)],
)
@pytest.mark.parametrize("server_at", [4, 7])
def test_a_harness_continues_from_its_own_checkpoint(make, name, kind, dtype, server_at):
    model = network(dtype=dtype)
    optimizer = make(model, kind, resume="harness")
    weights, state = saved(train(model, optimizer, range(4)), optimizer)
    train(model, optimizer, range(4, server_at))
    timeline = optimizer.session.timeline

    model = network(seed=1, dtype=dtype)
    model.load_state_dict(weights)
    optimizer = make(model, kind, resume="harness")
    assert_same(model, weights)
    optimizer.load_state_dict(state)
    train(model, optimizer, range(4, 9))

    expected = network(dtype=dtype)
    whole = make(expected, kind, session=name + "-whole")
    assert_same(model, train(expected, whole, range(9)))
    assert (optimizer.session.digest(), optimizer.step_count) == (whole.session.digest(), 9)
    assert (optimizer.session.timeline == timeline) == (server_at == 4)


def test_a_harness_without_a_checkpoint_starts_afresh_and_the_old_run_is_kept(make):
    model, expected = network(), network(seed=1)
    train(model, make(model), range(3))
    model = network(seed=1)
    optimizer = make(model, resume="harness")
    assert (optimizer.step_count, bool(optimizer.state)) == (0, False)
    assert_same(train(model, optimizer, range(2)), train(expected, reference(expected), range(2)))
    assert [checkpoint.step for checkpoint in optimizer.session.checkpoints()] == [3]


def test_resume_true_refuses_a_checkpoint_of_another_step(make):
    model = network()
    optimizer = make(model)
    _, state = saved(train(model, optimizer, range(2)), optimizer)
    train(model, optimizer, range(2))
    with pytest.raises(optstate.ResumeMismatch, match='resume="harness"'):
        make(network(), resume=True).load_state_dict(state)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_saving_and_reloading_its_own_state_has_no_effect(make, name, dtype):
    model, expected = network(dtype=dtype), network(dtype=dtype)
    timeline = make(model).session.timeline
    for steps in (range(2), range(2, 4)):
        optimizer = make(model, resume=True)
        for step in steps:
            optimizer.load_state_dict(optimizer.state_dict())
            model.load_state_dict(saved(model)[0])
            train(model, optimizer, [step])
            model.zero_grad()
            set_optimizer_state_dict(model, optimizer, get_optimizer_state_dict(model, optimizer))
    whole = make(expected, session=name + "-whole")
    train(expected, whole, range(4))
    assert (optimizer.session.digest(), optimizer.session.timeline) == (whole.session.digest(), timeline)


def test_changes_to_state_are_honoured(make):
    def run(build):
        model = network()
        optimizer = build(model)
        train(model, optimizer, range(2))
        optimizer.state[model[0].weight]["momentum_buffer"].mul_(3)
        train(model, optimizer, range(2))
        optimizer.state.clear()
        return train(model, optimizer, range(2))

    assert_same(run(make), run(reference))


def test_a_state_follows_names(make, name):
    model, expected = network(), network()
    optimizer = make(model)
    _, state = saved(train(model, optimizer, range(2)), optimizer)
    reordered = make(list(model.named_parameters())[::-1], session=name + "-reordered")
    reordered.load_state_dict(state)
    assert_same(train(model, reordered, [2]), train(expected, reference(expected), range(3)))

    with pytest.raises(optstate.ResumeMismatch, match=r"0\.bias"):
        make(model.named_parameters(prefix="net"), session=name + "-renamed").load_state_dict(state)
    model[2] = nn.Linear(4, 3)
    with pytest.raises(optstate.ResumeMismatch, match=r"2\.weight"):
        make(model, session=name + "-reshaped").load_state_dict(state)


@pytest.mark.parametrize(
    ("source", "target"), [("SGD", "HeavyBall"), ("HeavyBall", "SGD"), ("HeavyBall", "Nesterov"), ("AdamW", "Adam")]
)
def test_the_state_of_another_rule_is_refused(make, name, source, target):
    model = network()
    optimizer = make(model, source)
    train(model, optimizer, [0])
    with pytest.raises(optstate.ResumeMismatch):
        make(model, target, session=name + "-other").load_state_dict(optimizer.state_dict())


@pytest.mark.parametrize("synced", [True, False])
def test_true_parameters_load_under_nesterov(make, name, synced):
    expected = network()
    whole = make(expected, "Nesterov", session=name + "-whole")
    train(expected, whole, range(3))
    with whole.true_parameters():
        weights, state = saved(expected, whole)
    model = network(seed=1)
    optimizer = make(model, "Nesterov")
    optimizer.load_state_dict(state)
    model.load_state_dict(weights)
    if synced:
        optimizer.sync()
    else:
        with pytest.raises(optstate.StaleStep, match="sync"):
            train(model, optimizer, [3])
    assert_same(train(model, optimizer, [3, 4]), train(expected, whole, [3, 4]))
