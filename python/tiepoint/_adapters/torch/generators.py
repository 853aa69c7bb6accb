"""The state of one process's random number generators."""

from __future__ import annotations

import random
import sys
from typing import Any

import numpy as np
import torch


def capture(device: torch.device) -> dict[str, Any]:
    state = {"python": random.getstate(), "numpy": np.random.get_state()}
    return state | {
        one.type: _generators(one).get_rng_state(*_argument(one)) for one in _devices(device)
    }


def restore(state: dict[str, Any], device: torch.device) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    for one in _devices(device):
        if one.type in state:
            _generators(one).set_rng_state(state[one.type], *_argument(one))


def _devices(device: torch.device) -> list[torch.device]:
    return [torch.device("cpu"), *([] if device.type == "cpu" else [device])]


def _generators(device: torch.device) -> Any:
    if device.type == "xla":
        return sys.modules["torch_xla.core.xla_model"]
    return torch if device.type == "cpu" else torch.get_device_module(device.type)


def _argument(device: torch.device) -> list[torch.device]:
    return [] if device.type in ("cpu", "xla") else [device]
