"""Optimizer state and options, by parameter name."""

import copy

import pytest
import torch
from torch import nn

import tiepoint
from checks import assert_same, on_disk, weights
from models import Tied, tokens, train
from ranks import on_threads

OPTIMIZERS = {
    "AdamW": {"amsgrad": True},
    "Adam": {"fused": True},
    "SGD": {"momentum": 0.9},
    "Adafactor": {},
    "Adagrad": {},
    "NAdam": {},
    "ASGD": {},
    "RMSprop": {"centered": True, "momentum": 0.5},
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_fresh_optimizer_goes_on_as_if_never_stopped(ckpt, name):
    model = Tied()
    optimizer = getattr(torch.optim, name)(model.parameters(), lr=0.02, **OPTIMIZERS[name])
    train(model, optimizer, range(3))
    ckpt.save("a", model, optimizer=optimizer)

    resumed = Tied(seed=1)
    fresh = getattr(torch.optim, name)(resumed.parameters(), lr=5.0)
    fresh.register_step_pre_hook(lambda *_: steps.append(1))
    steps = []
    ckpt.load("a", resumed, optimizer=fresh)
    assert steps == []
    assert_same(fresh.state_dict(), optimizer.state_dict())
    train(model, optimizer, range(3, 6))
    train(resumed, fresh, range(3, 6))
    assert_same(weights(resumed), weights(model))


def test_lbfgs_keeps_its_history(ckpt):
    def step(model, optimizer):
        def closure():
            optimizer.zero_grad()
            (loss := model(tokens(0)).square().mean()).backward()
            return loss

        optimizer.step(closure)

    model, resumed = Tied(), Tied(1)
    optimizer, fresh = (torch.optim.LBFGS(m.parameters(), max_iter=3) for m in (model, resumed))
    step(model, optimizer)
    ckpt.save("a", model, optimizer=optimizer)
    ckpt.load("a", resumed, optimizer=fresh)
    step(model, optimizer)
    step(resumed, fresh)
    assert_same(weights(resumed), weights(model))


def trained(seed=0, **options):
    model = Tied(seed)
    optimizer = torch.optim.Adam(model.parameters(), **options)
    train(model, optimizer, range(2))
    return model, optimizer


def test_going_back_reuses_the_memory_and_forgets_later_state(ckpt):
    model, optimizer = trained(lr=torch.tensor(0.01))
    ckpt.save("a", model, optimizer=optimizer)
    expected = copy.deepcopy(optimizer.state_dict())
    model.unused.grad = torch.ones_like(model.unused)
    train(model, optimizer, range(2, 4))
    rate, moment = optimizer.param_groups[0]["lr"].mul_(2), optimizer.state[model.gain]["exp_avg"]
    ckpt.load("a", model, optimizer=optimizer)
    assert_same(optimizer.state_dict(), expected)
    assert optimizer.state[model.gain]["exp_avg"] is moment
    assert optimizer.param_groups[0]["lr"] is rate


def test_state_keeps_its_own_dtype_and_a_tie_has_it_once(ckpt):
    model, optimizer = trained()
    model.bfloat16()
    info = ckpt.save("a", model.state_dict(), optimizer=optimizer)
    stored = on_disk(info, "state")
    assert "optimizer/#model/embed.weight/exp_avg" in stored
    assert not any("head" in name for name in stored)
    resumed = Tied(1).bfloat16()
    fresh = torch.optim.Adam(resumed.parameters())
    ckpt.load("a", resumed, optimizer=fresh)
    assert_same(fresh.state_dict(), optimizer.state_dict())


def layers(*indices):
    """Some layers of a model of four, under the names that they have in the whole."""
    modules = {}
    for index in indices:
        modules[f"layer{index}"] = nn.Linear(2, 2, bias=False)
        nn.init.constant_(modules[f"layer{index}"].weight, index)
    return nn.ModuleDict(modules)


def test_pipeline_stages_that_number_their_parameters_alike_keep_their_own_state(folder):
    def save(ckpt):
        stage = layers(2 * ckpt.rank, 2 * ckpt.rank + 1)
        optimizer = torch.optim.Adam(stage.parameters(), lr=(0.1, 0.2)[ckpt.rank])
        sum((p.square() + p).sum() for p in stage.parameters()).backward()
        optimizer.step()
        ckpt.save("a", [stage], optimizer=[optimizer])
        rate = optimizer.param_groups[0]["lr"]
        return {name: (rate, optimizer.state[p]) for name, p in stage.named_parameters()}

    first, second = on_threads(folder, 2, save)

    def load(ckpt, indices):
        stages = [layers(index) for index in indices]
        optimizer = torch.optim.Adam([{"params": stage.parameters()} for stage in stages], lr=9)
        ckpt.load("a", stages, optimizer=optimizer)
        for stage, group in zip(stages, optimizer.param_groups, strict=True):
            ((name, parameter),) = stage.named_parameters()
            assert_same((group["lr"], optimizer.state[parameter]), (first | second)[name])

    on_threads(folder, 1, lambda ckpt: load(ckpt, range(4)))
    on_threads(folder, 3, lambda ckpt: load(ckpt, [[0], [1, 2], [3]][ckpt.rank]))

    model = layers(0, 1, 2, 3)
    with pytest.raises(tiepoint.MismatchError, match="'layer2.weight'.*different 'lr'"):
        tiepoint.open(folder).load("a", model, optimizer=torch.optim.Adam(model.parameters()))


def test_a_tie_across_stages_has_its_state_once(folder):
    def make(ckpt):
        stage = nn.Module()
        parameter = nn.Parameter(torch.ones(3))
        stage.register_parameter(("embed", "head")[ckpt.rank], parameter)
        return stage, parameter, torch.optim.SGD([parameter], lr=0.1, momentum=0.9)

    def body(ckpt):
        stage, parameter, optimizer = make(ckpt)
        parameter.grad = torch.arange(3.0)
        optimizer.step()
        info = ckpt.save("a", stage, optimizer=optimizer, ties=[["embed", "head"]])
        assert list(on_disk(info, "state")) == ["optimizer/#model/embed/momentum_buffer"]
        stage, parameter, optimizer = make(ckpt)
        ckpt.load("a", stage, optimizer=optimizer)
        assert_same(optimizer.state[parameter]["momentum_buffer"], torch.arange(3.0))

    on_threads(folder, 2, body)


def test_strict_concerns_the_optimizer_and_a_refusal_changes_nothing(ckpt):
    model, optimizer = trained()
    ckpt.save("with", model, optimizer=optimizer)
    ckpt.save("without", model)
    resumed = Tied(1)
    partial = torch.optim.Adam(resumed.up.parameters(), lr=7)
    with pytest.raises(tiepoint.LayoutError, match=r"lacks optimizer\['up.weight'\]"):
        ckpt.load("without", resumed, optimizer=partial)
    with pytest.raises(tiepoint.LayoutError, match=r"optimizer\['gain'\].*no rank's optimizer"):
        ckpt.load("with", resumed, optimizer=partial)
    assert_same(weights(resumed), weights(Tied(1)))
    assert not partial.state and partial.param_groups[0]["lr"] == 7

    missing = ckpt.load("without", resumed, optimizer=partial, strict=False).missing
    assert missing == ["optimizer['up.weight']", "optimizer['up.bias']"]
    loaded = ckpt.load("with", resumed, optimizer=partial, strict=False)
    assert "optimizer['gain']" in loaded.unexpected
    assert_same(partial.state[resumed.up.bias], optimizer.state[model.up.bias])
    assert ckpt.load("with", resumed).unexpected == []


def test_the_state_of_another_kind_of_optimizer_is_refused(ckpt):
    model, optimizer = trained()
    ckpt.save("a", model, optimizer=optimizer)
    ckpt.load("a", model, optimizer=torch.optim.AdamW(model.parameters()))
    with pytest.raises(tiepoint.LayoutError, match="'momentum'.*not by SGD"):
        ckpt.load("a", model, optimizer=torch.optim.SGD(model.parameters()))


class Counting(torch.optim.SGD):
    """Keeps state that belongs to no parameter, in both ways that optimizers do."""

    calls = 0

    def step(self):
        self.calls += 1
        self.state["k"] = torch.tensor([self.calls])
        super().step()

    def state_dict(self):
        return super().state_dict() | {"calls": self.calls}

    def load_state_dict(self, state_dict):
        self.calls = state_dict["calls"]
        super().load_state_dict(state_dict)


def test_state_that_belongs_to_no_parameter_is_kept(ckpt):
    model, resumed = Tied(), Tied(1)
    optimizer, fresh = (Counting(m.parameters(), lr=0.1, momentum=0.5) for m in (model, resumed))
    train(model, optimizer, range(3))
    ckpt.save("a", model, optimizer=optimizer)
    ckpt.load("a", resumed, optimizer=fresh)
    assert_same(fresh.state_dict(), optimizer.state_dict())


def test_what_is_no_optimizer_of_the_model_is_refused(ckpt):
    model, optimizer = trained()
    with pytest.raises(tiepoint.UsageError, match="give both"):
        ckpt.save("a", optimizer=optimizer)
    with pytest.raises(tiepoint.UsageError, match="not a dict"):
        ckpt.save("a", model, optimizer=optimizer.state_dict())
    ckpt.save("a", model, optimizer=optimizer)
    with pytest.raises(tiepoint.LayoutError, match="lacks.*outside the model"):
        ckpt.load("a", Tied(), optimizer=optimizer)
