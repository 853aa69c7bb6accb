"""Modules and optimizers that PyTorch's own saving restores, and that go beyond plain names.

Each module maps [batch, 4] to [batch, 4], and each optimizer takes parameters and `lr`.
"""

import collections
import dataclasses
import enum

import torch
import torch.distributed as dist
from torch import nn


class WithExtraState(nn.Linear):
    def __init__(self, state):
        super().__init__(2, 2)
        self.state = state

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state


class Cached(nn.Module):
    """A post-hook renews what it keeps of its gain."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.register_buffer("gain", torch.rand(4) + 0.5)
        self.renew(self)
        self.register_load_state_dict_post_hook(self.renew)

    @staticmethod
    def renew(module, _=None):
        module.inverse = 1 / module.gain

    def forward(self, x):
        return self.linear(x) * self.inverse


class Fused(nn.Module):
    """One parameter, which its state_dict has as two, as in torchtitan."""

    def __init__(self, width=4):
        super().__init__()
        self.both = nn.Parameter(torch.randn(2 * width, width) / 2)
        self.register_state_dict_post_hook(_split)
        self.register_load_state_dict_pre_hook(_join)

    def forward(self, x):
        gate, up = (x @ self.both.T).chunk(2, -1)
        return gate.sigmoid() * up


def _split(module, state_dict, prefix, _):
    both = state_dict.pop(prefix + "both")
    halves = both.detach().chunk(2)
    state_dict[prefix + "gate"], state_dict[prefix + "up"] = halves


def _join(module, state_dict, prefix, *_):
    if prefix + "gate" in state_dict:
        halves = [state_dict.pop(prefix + name) for name in ("gate", "up")]
        state_dict[prefix + "both"] = torch.cat(halves)


class OldNormed(nn.Module):
    """It has `weight_g` and `weight_v`."""

    def __init__(self):
        super().__init__()
        self.linear = nn.utils.weight_norm(nn.Linear(4, 4))

    def forward(self, x):
        return self.linear(x)


class Normed(OldNormed):
    """The same with a parametrization, whose hook takes the old names."""

    def __init__(self):
        nn.Module.__init__(self)
        self.linear = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))


class Averaging(torch.optim.Optimizer):
    """Pulls the weights of an inner Adam towards their average. Its state_dict is its own."""

    def __init__(self, parameters, lr=0.01):
        self.inner = torch.optim.Adam(parameters, lr=lr)
        super().__init__(self.inner.param_groups, self.inner.defaults)
        self.count = 0
        self.averages = [p.detach().clone() for p in self._parameters()]

    def _parameters(self):
        return [p for group in self.param_groups for p in group["params"]]

    def step(self, closure=None):
        loss = self.inner.step(closure)
        self.count += 1
        with torch.no_grad():
            for average, parameter in zip(self.averages, self._parameters(), strict=True):
                average.lerp_(parameter, 1 / (self.count + 1))
                parameter.lerp_(average, 0.25)
        return loss

    def state_dict(self):
        return {"inner": self.inner.state_dict(), "averages": self.averages, "count": self.count}

    def load_state_dict(self, state_dict):
        self.inner.load_state_dict(state_dict["inner"])
        self.param_groups = self.inner.param_groups
        self.averages, self.count = list(state_dict["averages"]), state_dict["count"]


class Phase(enum.Enum):
    WARM = 0.5
    STEADY = 1.0


Rates = collections.namedtuple("Rates", "fast slow")


@dataclasses.dataclass
class Projector:
    basis: torch.Tensor
    rates: Rates


class _ByHand(torch.optim.Optimizer):
    def __init__(self, parameters, lr=0.01):
        super().__init__(parameters, {"lr": lr})

    def step(self, closure=None):
        loss = None if closure is None else closure()
        members = [(p, group) for group in self.param_groups for p in group["params"]]
        with torch.no_grad():
            for number, (parameter, group) in enumerate(members):
                self.update(number, parameter, group)
        return loss


class Odd(_ByHand):
    """Its state has a deque, float keys, an enum, an object and a tensor stored by columns."""

    def update(self, _, parameter, group):
        if parameter.grad is None:
            return
        state, grad = self.state[parameter], parameter.grad
        if not state:
            basis = grad.clone() if grad.ndim != 2 else grad.T.contiguous().T
            state["projector"] = Projector(basis, Rates(0.5, 0.25))
            state["recent"] = collections.deque()
            state["moments"] = {0.9: torch.zeros_like(grad), 0.99: torch.zeros_like(grad)}
            group["phase"] = Phase.WARM
        projector, recent = state["projector"], state["recent"]
        recent.append(grad.clone())
        if len(recent) > 2:
            recent.popleft()
            group["phase"] = Phase.STEADY
        for beta, moment in state["moments"].items():
            moment.lerp_(grad, 1 - beta)
        projector.basis.lerp_(grad, projector.rates.slow)
        # As a kernel might, it rounds otherwise for another order in memory.
        order = 1.0 if projector.basis.is_contiguous() else 1.001
        direction = sum(state["moments"].values()) + sum(recent) + projector.basis * order
        parameter.sub_(direction, alpha=group["lr"] * group["phase"].value * projector.rates.fast)


class Dealt(_ByHand):
    """Each rank has the momentum of some parameters and sends those out, as in distributed Muon."""

    def update(self, number, parameter, group):
        is_alone = not dist.is_initialized()
        owner = 0 if is_alone else number % dist.get_world_size()
        if parameter.grad is not None and (is_alone or owner == dist.get_rank()):
            state = self.state[parameter]
            if not state:
                state.update(momentum=torch.zeros_like(parameter), step=0)
            state["step"] += 1
            state["momentum"].lerp_(parameter.grad, 0.25)
            parameter.sub_(state["momentum"], alpha=group["lr"] / state["step"])
        if not is_alone:
            dist.broadcast(parameter.data, owner)
