"""Training jobs of awkward modules and optimizers, for each framework to save and resume.

A framework gives `train(case, folder, first, last, stock=)`. That builds the job, resumes from
`folder/first` unless that is 0, trains up to epoch `last`, saves `folder/last`, and returns
`outcome` of the model.
"""

import dataclasses
import functools
import warnings
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn

import awkward
import tiepoint
from checks import assert_same


def one(kind):
    return functools.partial(_optimizers, kind)


def _optimizers(kind, model):
    return [kind(model.parameters(), lr=0.05)]


def overlapping(model):
    return [torch.optim.Adam(layers.parameters(), lr=0.05) for layers in (model, model[0])]


class Wrapper:
    """Has what the frameworks ask of an optimizer, and is no torch.optim.Optimizer."""

    def __init__(self, parameters, lr):
        self._averaging = awkward.Averaging(parameters, lr)

    param_groups = property(lambda self: self._averaging.param_groups)
    defaults = property(lambda self: self._averaging.defaults)
    state = property(lambda self: self._averaging.inner.state)

    def step(self, closure=None):
        return self._averaging.step(closure)

    def zero_grad(self):
        self._averaging.zero_grad()

    def state_dict(self):
        return self._averaging.state_dict()

    def load_state_dict(self, state_dict):
        self._averaging.load_state_dict(state_dict)


class Counting(nn.Module):
    """Its buffer follows the rank's own batches."""

    def __init__(self):
        super().__init__()
        self.register_buffer("level", torch.zeros(4))

    def forward(self, x):
        if self.training:
            self.level = self.level.lerp(x.detach().mean(0), 0.5)
        return x - self.level


class Drifting(torch.optim.Adam):
    """On the second rank, each step is off by one last bit."""

    def step(self, closure=None):
        loss = super().step(closure)
        if dist.get_rank():
            weight = self.param_groups[0]["params"][0].data.view(-1)
            weight[0] = weight[0].nextafter(torch.tensor(9.0))
        return loss


_ADAM = one(torch.optim.Adam)


@dataclasses.dataclass(frozen=True)
class Case:
    layer: Callable = nn.Identity
    optimizers: Callable = _ADAM
    # What the jobs that resume have in place of `layer`.
    later_layer: Callable | None = None
    has_own_data: bool = True

    def batches(self):
        seed = dist.get_rank() if self.has_own_data and dist.is_initialized() else 0
        return torch.rand(2, 3, 4, generator=torch.Generator().manual_seed(seed))

    def model(self, epoch):
        """Each epoch's begins with other values."""
        torch.manual_seed(epoch)
        return nn.Sequential(nn.Linear(4, 4), ((epoch and self.later_layer) or self.layer)())


ALONE = {
    "post-hook": Case(awkward.Cached),
    "weight_norm": Case(awkward.OldNormed, later_layer=awkward.Normed),
    "fused": Case(awkward.Fused),
    "two optimizers": Case(awkward.Fused, overlapping),
    "averaging": Case(optimizers=one(awkward.Averaging)),
    "odd state": Case(optimizers=one(awkward.Odd)),
    "no Optimizer": Case(optimizers=one(Wrapper)),
}
# The stock tools keep the first rank's state alone, so the control is a job that never stops.
ON_RANKS = {
    "dealt": Case(awkward.Fused, one(awkward.Dealt)),
    "buffers": Case(Counting),
    "drift": Case(optimizers=one(Drifting)),
}


def loss_of(model, batch):
    return (model(batch) - batch).square().mean()


def outcome(model):
    with torch.no_grad():
        return [
            model.eval()(torch.ones(1, 4)),
            *(one.clone() for one in model.state_dict().values()),
        ]


def in_three_jobs(train, case, folder, *, stock):
    return [train(case, folder, epoch, epoch + 1, stock=stock) for epoch in range(3)][-1]


def check_beside_stock(train, name, folder):
    expected = in_three_jobs(train, ALONE[name], folder / "stock", stock=True)
    assert_same(in_three_jobs(train, ALONE[name], folder / "ours", stock=False), expected, name)


def check_each_rank(train, folder):
    warnings.filterwarnings("ignore", ".*differ", tiepoint.CheckpointWarning)
    for name, case in ON_RANKS.items():
        expected = train(case, folder / name / "unbroken", 0, 3, stock=True)
        assert_same(in_three_jobs(train, case, folder / name, stock=False), expected, name)
