"""Modules that a seed builds from hooks, parametrizations, ties, buffers, extra state and wrappers.

All map [batch, 4] to [batch, 4]. The seed decides the structure, and torch's seed the values.
"""

import collections
import random

import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import parametrizations, parametrize, prune

import awkward


class Counting(nn.Module):
    """Its extra state changes with each pass in training."""

    def __init__(self, as_tensor):
        super().__init__()
        self.as_tensor, self.recent = (
            as_tensor,
            collections.deque([torch.rand(()).item()], maxlen=3),
        )

    def get_extra_state(self):
        if self.as_tensor:
            return torch.tensor(self.recent, dtype=torch.float64)
        return {"recent": self.recent.copy(), 0.5: awkward.Phase.WARM}

    def set_extra_state(self, state):
        self.recent = collections.deque(state.tolist() if self.as_tensor else state["recent"], 3)

    def forward(self, x):
        if self.training:
            self.recent.append(self.recent[-1] / 2)
        return x + sum(self.recent)


class Growing(nn.Module):
    """Its buffer takes its size from what is loaded."""

    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.rand(1))

    def _load_from_state_dict(self, state, prefix, *others):
        self.seen = torch.empty_like(state[prefix + "seen"])
        super()._load_from_state_dict(state, prefix, *others)

    def forward(self, x):
        if self.training:
            self.seen = torch.cat([self.seen, x.detach().mean().view(1)])
        return x + self.seen.mean()


class Symmetric(nn.Module):
    def forward(self, weight):
        return (weight + weight.T) / 2


class Tied(nn.Module):
    def __init__(self, shares_the_module):
        super().__init__()
        self.first = nn.Linear(4, 4)
        self.second = self.first if shares_the_module else nn.Linear(4, 4)
        self.second.weight = self.first.weight

    def forward(self, x):
        return self.second(self.first(x).tanh())


def linear():
    return nn.Linear(4, 4)


LEAVES = [
    linear,
    awkward.Cached,
    awkward.Fused,
    awkward.Normed,
    Growing,
    lambda: Counting(True),
    lambda: Counting(False),
    lambda: Tied(True),
    lambda: Tied(False),
    lambda: nn.BatchNorm1d(4),
    lambda: nn.utils.spectral_norm(linear()),
    lambda: parametrizations.spectral_norm(linear()),
    lambda: parametrizations.orthogonal(linear()),
    lambda: parametrize.register_parametrization(linear(), "weight", Symmetric()),
    lambda: prune.random_unstructured(linear(), "weight", 0.25),
]


def _under(state, prefix):
    return [key for key in state if key.startswith(prefix)]


def _is_square(value):
    return isinstance(value, torch.Tensor) and value.shape == (4, 4)


def _both_ways(module, change):
    """`change(state, prefix)` is its own reverse."""
    module.register_state_dict_post_hook(lambda _, state, prefix, __: change(state, prefix))
    module.register_load_state_dict_pre_hook(lambda _, state, prefix, *__: change(state, prefix))


def transposed(module):
    def change(state, prefix):
        state.update(
            {k: state[k].detach().T for k in _under(state, prefix) if _is_square(state[k])}
        )

    _both_ways(module, change)


def negated(module):
    def change(state, prefix):
        state.update({k: -state[k].detach() for k in _under(state, prefix) if _is_square(state[k])})

    _both_ways(module, change)


def renamed(module):
    def on_save(_, state, prefix, __):
        state.update({f"{key}_v0": state.pop(key) for key in _under(state, prefix)})

    def on_load(_, state, prefix, *__):
        state.update({key.removesuffix("_v0"): state.pop(key) for key in _under(state, prefix)})

    module.register_state_dict_post_hook(on_save)
    module.register_load_state_dict_pre_hook(on_load)


def halved_on_loading(module):
    def on_load(_, state, prefix, *__):
        state.update({k: state[k] / 2 for k in _under(state, prefix) if _is_square(state[k])})

    module.register_load_state_dict_pre_hook(on_load)


def summed_after_loading(module):
    def on_load(*_):
        module.offset = sum(p.detach().sum() for p in module.parameters()) / 100

    on_load()
    module.register_load_state_dict_post_hook(on_load)
    module.register_forward_hook(lambda _, __, output: output + module.offset)


HOOKS = [transposed, negated, renamed, halved_on_loading, summed_after_loading]


def _tree(choices, depth):
    if depth == 0:
        return choices.choice(LEAVES)()
    children = [_tree(choices, choices.randrange(depth)) for _ in range(choices.randint(1, 3))]
    module = nn.Sequential(*children, nn.Tanh())
    if choices.random() < 0.5:
        choices.choice(HOOKS)(module)
    # Recomputing a pass would change the state of some leaves once more.
    if choices.random() < 0.2:
        return checkpoint_wrapper(module, checkpoint_fn=lambda function, x: function(x))
    return module


def build(seed):
    """A model and its optimizers."""
    choices = random.Random(seed)
    model = nn.Sequential(linear(), _tree(choices, 3))
    if choices.random() < 0.3:
        choices.choice(HOOKS)(model)
    if choices.random() < 0.15:
        model = nn.DataParallel(model)
    parameters = list(model.parameters())
    kinds = [torch.optim.Adam, torch.optim.Adafactor, awkward.Averaging, awkward.Odd]
    shares = choices.choice(
        [[parameters], [parameters[:1], parameters[1:]], [parameters[:2], parameters]]
    )
    return model, [choices.choice(kinds)(share, lr=0.01) for share in shares]
