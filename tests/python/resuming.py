"""Trains small models in steps that depend on nothing but their number."""

import copy
import io

import torch

from checks import assert_same


def batch(step, width=4):
    return torch.randn(6, width, generator=torch.Generator().manual_seed(step))


def train(model, optimizers, steps):
    """All ranks have the same data, so that the result does not depend on their number."""
    optimizers = optimizers if isinstance(optimizers, list) else [optimizers]
    for step in steps:
        torch.manual_seed(step)
        model.zero_grad()
        (model(batch(step)) - 1).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
    return parameters_of(model)


def parameters_of(model):
    whole = (p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters())
    return [parameter.detach().clone() for parameter in whole]


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def load_stock(saved, fresh):
    """Each is a model and its optimizers."""
    for owner, other in zip(saved, fresh, strict=True):
        other.load_state_dict(through_a_file(owner.state_dict()))


def assert_computes_alike(model, control):
    for is_training in (False, True):
        outputs = []
        for one in (model, control):
            torch.manual_seed(0)
            outputs.append(copy.copy(one.train(is_training)(batch(99)).detach()))
        assert_same(*outputs, "the output")
