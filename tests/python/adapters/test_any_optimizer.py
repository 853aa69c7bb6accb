"""Optimizers whose state does not go by parameter name alone, beside an unbroken run."""

import collections
import copy
import io
import os
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel

import awkward
import tiepoint
from checks import assert_same, weights
from ranks import in_processes, on_threads
from resuming import load_stock, train


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 4))


class Bare:
    """It is no torch.optim.Optimizer, and does not show its parameters."""

    def __init__(self, parameters):
        self._inner = torch.optim.Adam(parameters)
        self.step = self._inner.step

    def state_dict(self):
        return [self._inner.state_dict()]

    def load_state_dict(self, state):
        self._inner.load_state_dict(state[0])


class OnCopies(torch.optim.Adam):
    """It steps copies of the parameters, as offloading does, and its state_dict lacks those."""

    def __init__(self, parameters):
        self.pairs = [(p, p.detach().clone()) for p in parameters]
        super().__init__([own for _, own in self.pairs])

    @torch.no_grad()
    def step(self):
        for parameter, own in self.pairs:
            own.grad = parameter.grad
        super().step()
        for parameter, own in self.pairs:
            parameter.copy_(own)


class Sharing(awkward._ByHand):
    """All parameters share one count and one generator."""

    def update(self, number, parameter, group):
        first = self.state[group["params"][0]]
        if not first:
            first.update(count=torch.zeros(()), chance=random.Random(1))
        state = self.state[parameter] = self.state[parameter] or dict(first)
        state["count"] += 1
        parameter.sub_(parameter.grad * state["chance"].random() / state["count"])


class Flat(awkward._ByHand):
    """Each momentum is a view of one buffer, which decays as a whole."""

    def update(self, number, parameter, group):
        if not self.state[parameter]:
            sizes = [p.numel() for p in group["params"]]
            self.state[parameter]["all"] = whole = torch.zeros(sum(sizes))
            for one, view in zip(group["params"], whole.split(sizes), strict=True):
                self.state[one]["momentum"] = view.view_as(one)
        if "all" in self.state[parameter]:
            self.state[parameter]["all"].mul_(0.5)
        parameter.sub_(self.state[parameter]["momentum"].add_(parameter.grad), alpha=0.1)


class Renewing(torch.optim.SGD):
    """It keeps something that it works out from its state."""

    scale = 1.0

    def __setstate__(self, state):
        super().__setstate__(state)
        self.scale = 1 / self.state["count"]

    def step(self):
        self.param_groups[0]["lr"] = self.param_groups[0]["shape"](0.1 * self.scale)
        super().step()
        self.state["count"] = self.state.get("count", 1) + 1
        self.scale = 1 / self.state["count"]


class Warming:
    calls = 0

    def __call__(self):
        self.calls += 1
        return self.calls / 100


class Scheduling(torch.optim.SGD):
    def step(self):
        self.param_groups[0]["lr"] = self.param_groups[0]["schedule"]()
        super().step()


class Clearing(awkward.Averaging):
    def load_state_dict(self, state_dict):
        for own, saved in zip(self.averages, state_dict["averages"], strict=True):
            own.zero_().add_(saved)
        super().load_state_dict(state_dict | {"averages": self.averages})


OPTIMIZERS = {
    "a schedule with state": lambda m: [
        Scheduling([{"params": m.parameters(), "schedule": Warming()}])
    ],
    "state that is cleared first": lambda m: [Clearing(m.parameters())],
    "its own layout": lambda m: [awkward.Averaging(m.parameters())],
    "odd values": lambda m: [awkward.Odd(m.parameters())],
    "a layer in two": lambda m: [
        torch.optim.Adam(m[:3].parameters()),
        torch.optim.SGD(m[2:].parameters(), lr=0.1, momentum=0.5),
    ],
    "another class": lambda m: [Bare(m.parameters())],
    "copies of the parameters": lambda m: [OnCopies(m.parameters())],
    "shared objects": lambda m: [Sharing(m.parameters())],
    "views of a buffer": lambda m: [Flat(m.parameters())],
    "__setstate__": lambda m: [Renewing([{"params": m.parameters(), "shape": abs}])],
    "dealt out": lambda m: [awkward.Dealt(m.parameters())],
}


def job(kind, seed, layout="plain"):
    model = network(seed)
    if layout == "fsdp2":
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    if layout == "fsdp1":
        model = FullyShardedDataParallel(model, device_id=torch.device("cpu"))
    optimizers = (OPTIMIZERS | PER_RANK)[kind](model)
    return DistributedDataParallel(model) if layout == "ddp" else model, optimizers


def leg(folder, kind, layout, steps):
    """A new job resumes, makes some steps and saves."""
    model, optimizers = job(kind, steps.start, layout)
    with tiepoint.Checkpointer(os.path.join(folder, kind)) as ckpt:
        if steps.start:
            ckpt.load("latest", model, optimizer=optimizers)
        result = train(model, optimizers, steps)
        ckpt.save(f"step-{steps.stop}", model, optimizer=optimizers)
    return result


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_it_resumes_exactly_twice(folder, kind):
    for start in (0, 3, 6):
        result = leg(folder, kind, "plain", range(start, start + 3))
    assert_same(result, train(*job(kind, 0), range(9)))


@pytest.mark.parametrize("kind", [kind for kind in OPTIMIZERS if "copies" not in kind])
def test_it_loads_over_later_state_as_pytorch_does(ckpt, kind):
    model, optimizers = job(kind, 0)
    control, others = job(kind, 1)
    train(model, optimizers, range(3))
    load_stock([model, *optimizers], [control, *others])
    ckpt.save("a", model, optimizer=optimizers)
    train(model, optimizers, range(3, 5))
    ckpt.load("a", model, optimizer=optimizers)
    assert_same(train(model, optimizers, range(3, 6)), train(control, others, range(3, 6)))


SHARDED = [
    "its own layout",
    "odd values",
    "a layer in two",
    "another class",
    "copies of the parameters",
]


def legs(folder, steps):
    cases = [("ddp", kind) for kind in OPTIMIZERS] + [("fsdp2", kind) for kind in SHARDED]
    return {case: leg(folder / case[0], case[1], case[0], steps) for case in cases}


def test_it_resumes_on_other_numbers_of_ranks(folder):
    # A mean over a power of two of equal gradients is exact.
    for number, world_size in enumerate((2, 2, 4, 2)):
        results = in_processes(world_size, legs, folder, range(2 * number, 2 * number + 2))[0]
    for (layout, kind), result in results.items():
        assert_same(result, train(*job(kind, 0), range(8)), f"{kind} under {layout}")


class OnSlices(awkward._ByHand):
    """Each rank has other statistics, of its own part of each parameter."""

    def update(self, number, parameter, group):
        weight, grad = (
            getattr(t, "_local_tensor", t).view(-1) for t in (parameter, parameter.grad)
        )
        state = self.state[parameter]
        state["norm"] = state.get("norm", 1.0) + float(grad.norm())
        state["recent"] = state.get("recent", 0) / 2 + grad[: 2 + dist.get_rank()]
        weight.sub_(grad / state["norm"] + state["recent"].sum() / 100)


class OnPartialSums(awkward._ByHand):
    def update(self, number, parameter, group):
        state = self.state[parameter]
        before, state["sum"] = state.get("sum"), parameter.grad.sum()
        parameter.sub_(parameter.grad + (0 if before is None else before.full_tensor() / 100))


PER_RANK = {
    "slices": lambda m: [OnSlices(m.parameters())],
    "wrapped slices": lambda m: [Wrapping(OnSlices(m.parameters()))],
    "partial sums": lambda m: [OnPartialSums(m.parameters())],
}
ON_ONE_LAYOUT = [(layout, kind) for layout in ("fsdp1", "fsdp2") for kind in list(PER_RANK)[:2]]
ON_ONE_LAYOUT += [("fsdp1", "its own layout")]


class Wrapping(Bare):
    def __init__(self, inner):
        self._inner, self.step, self.param_groups = inner, inner.step, inner.param_groups


def resume_on_one_layout(folder):
    for layout, kind in [*ON_ONE_LAYOUT, ("fsdp2", "partial sums")]:
        for start in (0, 2, 4):
            result = leg(folder / layout, kind, layout, range(start, start + 2))
        assert_same(result, train(*job(kind, 0, layout), range(6)), f"{kind} under {layout}")


def refuse_another_layout(folder):
    # The terms of a partial sum are known to add up.
    result = leg(folder / "fsdp2", "partial sums", "fsdp2", range(6, 7))
    torch.testing.assert_close(result, train(*job("partial sums", 0, "fsdp2"), range(7)))
    for layout, kind in ON_ONE_LAYOUT:
        with pytest.raises(
            tiepoint.LayoutError, match=r"optimizer\[.*or load without the optimizer"
        ):
            leg(folder / layout, kind, layout, range(6, 7))


def test_state_that_differs_between_ranks_resumes_only_on_its_own_layout(folder):
    in_processes(2, resume_on_one_layout, folder)
    in_processes(1, refuse_another_layout, folder)


def test_each_rank_gets_only_the_state_that_it_had(folder):
    networks = [network(0), network(1)]

    def body(ckpt):
        def make(seed):
            model = copy.deepcopy(networks[seed])
            return model, torch.optim.SGD(model.parameters(), lr=0.0, momentum=0.5)

        model, optimizer = make(0)
        for name in "abc":
            for parameter in list(model.parameters())[ckpt.rank :: 2]:
                parameter.grad = torch.ones_like(parameter)
            optimizer.step()
            ckpt.save(name, model, optimizer=optimizer)
            expected = optimizer.state_dict()
            model, optimizer = make(1)
            ckpt.load(name, model, optimizer=optimizer)
            assert_same(optimizer.state_dict(), expected)

    on_threads(folder, 2, body)


def test_a_rank_keeps_state_that_only_another_has_stepped_since(folder):
    networks = [network(0), network(0)]

    def body(ckpt):
        model = networks[ckpt.rank]
        optimizer = awkward.Dealt(model.parameters(), lr=0.0)
        for name in "abc":
            for parameter in model.parameters():
                is_stepped = name == "a" or ckpt.rank == 0
                parameter.grad = torch.full_like(parameter, ckpt.rank + 1) if is_stepped else None
            optimizer.step()
            ckpt.save(name, model, optimizer=optimizer)
            expected, optimizer = optimizer.state_dict(), awkward.Dealt(model.parameters())
            ckpt.load(name, model, optimizer=optimizer)
            assert_same(optimizer.state_dict(), expected)

    on_threads(folder, 2, body)


def test_state_follows_a_cast_of_its_parameters_as_in_pytorch(ckpt):
    saved, control, fresh = [(m := network(0), torch.optim.Adam(m.parameters())) for _ in range(3)]
    train(*saved, range(2))
    ckpt.save("a", saved[0], optimizer=saved[1])
    for model, _ in (control, fresh):
        model.bfloat16()
    load_stock(saved, control)
    ckpt.load("a", fresh[0], optimizer=fresh[1], cast=True)
    assert_same(fresh[1].state_dict(), control[1].state_dict())


def test_an_object_keeps_the_objects_and_functions_that_it_was_made_with(ckpt):
    ckpt.save("a", extra={"outer": Holder({"inner": Holder(7), "shape": abs})})
    outer = Holder({"inner": (inner := Holder(0)), "shape": abs})
    ckpt.load("a", extra={"outer": outer})
    assert outer.state == {"inner": inner, "shape": abs} and inner.state == 7
    assert ckpt.load("a").extra["outer"] == {"inner": 7, "shape": "abs"}


def test_state_by_position_is_refused_for_other_parameters(ckpt):
    model = network(0)
    ckpt.save("a", model, optimizer=awkward.Averaging(model.parameters()))
    fresh = network(1)
    with pytest.raises(
        tiepoint.LayoutError, match=r"optimizer\[0\].*'0.weight' where it has '4.bias'"
    ):
        ckpt.load("a", fresh, optimizer=awkward.Averaging(list(fresh.parameters())[::-1]))
    assert_same(weights(fresh), weights(network(1)))
    ckpt.save("two", model, optimizer=OPTIMIZERS["a layer in two"](model))
    with pytest.raises(tiepoint.LayoutError, match=r"holds optimizer\[1\]"):
        ckpt.load("two", fresh, optimizer=OPTIMIZERS["a layer in two"](fresh)[0])


def test_sparse_momentum_and_a_sparse_buffer_resume(ckpt):
    def make(seed):
        torch.manual_seed(seed)
        model = nn.Embedding(5, 4, sparse=True)
        model.register_buffer("links", torch.randn(5, 5).relu().to_sparse())
        return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)

    def step(model, optimizer, rows):
        optimizer.zero_grad()
        (model.links @ model(torch.tensor(rows))).square().sum().backward()
        optimizer.step()
        return model.weight

    step(*(saved := make(0)), [0, 1, 1, 3, 3])
    ckpt.save("a", saved[0], optimizer=saved[1])
    ckpt.load("a", (fresh := make(1))[0], optimizer=fresh[1])
    assert_same(step(*fresh, [1, 2, 2, 2, 4]), step(*saved, [1, 2, 2, 2, 4]))


class Holder:
    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Slotted:
    __slots__ = ("unset", "value")


class Options(dict):
    pass


def test_containers_enums_objects_and_strides_come_back_as_they_were(ckpt):
    slotted, options = Slotted(), Options(a=1)
    slotted.value, options.note = torch.arange(6.0).view(2, 3).T, "n"
    values = [
        collections.deque([1, (2.0,)], maxlen=3),
        {0.5: "a", (1, 2): "b", None: "c", awkward.Phase.WARM: "d", True: "e"},
        collections.defaultdict(list, a=[1]),
        awkward.Rates(1, 2),
        [1j, range(3), slice(1, None), bytearray(b"a"), torch.device("cpu")],
        np.asfortranarray(np.eye(2, 3)),
    ]
    generators = [random.Random(1), np.random.default_rng(1), torch.Generator().manual_seed(1)]
    ckpt.save("a", extra={"values": values, "holder": Holder([slotted, options, *generators])})
    loaded = ckpt.load("a", extra={"values": None, "holder": (holder := Holder())}).extra
    assert repr(loaded["values"]) == repr(values) and loaded["values"][-1].flags.fnc
    first, second, *others = holder.state
    assert_same(first.value, slotted.value)
    assert first.value.stride() == (1, 3) and not hasattr(first, "unset")
    assert (type(second), second, second.note) == (Options, options, "n")
    draws = [
        [a.random(), b.random(), torch.rand(1, generator=c)] for a, b, c in (others, generators)
    ]
    assert_same(*draws)


class Trapped:
    def __reduce__(self):
        return pytest.fail, ("a pickle's code ran",)

    def __setstate__(self, _):
        pytest.fail("__setstate__ ran")

    def __new__(cls):
        assert not vars(cls).get("is_armed"), "a constructor ran"
        return super().__new__(cls)


def test_a_load_runs_no_code_that_the_checkpoint_chooses(ckpt, monkeypatch):
    (trapped := Trapped()).value = 1
    ckpt.save("a", extra={"holder": Holder(trapped)})
    monkeypatch.setattr(Trapped, "is_armed", True, raising=False)
    ckpt.load("a", extra={"holder": (holder := Holder())})
    assert (type(holder.state), holder.state.value) == (Trapped, 1)
    for stand_in in (os.system, io.FileIO, type("Closing", (), {"__del__": lambda _: None})):
        monkeypatch.setitem(globals(), "Trapped", stand_in)
        with pytest.raises(tiepoint.LayoutError, match="Trapped'; import that class"):
            ckpt.load("a", extra={"holder": Holder()})
    assert ckpt.load("a").extra["holder"] == {"value": 1}


@pytest.mark.parametrize("value", [os.system, io.StringIO(), lambda: None, Trapped])
def test_what_only_a_pickle_could_hold_is_refused_by_its_path(ckpt, value):
    model = network(0)
    optimizer = torch.optim.SGD(model.parameters())
    optimizer.state[model[0].bias]["odd"] = value
    with pytest.raises(tiepoint.LayoutError, match=r"optimizer\['0.bias'\]\['odd'\].*pickle"):
        ckpt.save("a", model, optimizer=optimizer)
