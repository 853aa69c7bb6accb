"""The state of one process's random number generators."""

from __future__ import annotations

import random
import sys
from typing import Any

import numpy as np
import torch

from tiepoint._core.frameworks import Generator


def in_use() -> dict[str, Generator]:
    found = {"torch": _wrapped(torch.default_generator)}
    accelerator = torch.accelerator.current_accelerator()
    runtime: Any = accelerator and torch.get_device_module(accelerator)
    # There are none until the device is first used.
    if on_devices := getattr(runtime, "default_generators", ()):
        # From the current one, as the rank may have another device next time.
        first = runtime.current_device()
        for number, generator in enumerate([*on_devices[first:], *on_devices[:first]]):
            found[f"{runtime.__name__}+{number}"] = _wrapped(generator)
    if xla := sys.modules.get("torch_xla.core.xla_model"):
        found["torch_xla"] = Generator(
            lambda: b"%d" % xla.get_rng_state(),
            lambda state: xla.set_rng_state(int(state)),
            xla.set_rng_state,
        )
    return found


def _wrapped(generator: torch.Generator) -> Generator:
    return Generator(
        lambda: generator.get_state().numpy().tobytes(),
        lambda state: generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8)),
        generator.manual_seed,
    )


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
