"""The state of one process's random number generators."""

from __future__ import annotations

import json
from typing import Any

import paddle
from paddle.base import core

from tiepoint._core.frameworks import Generator


def in_use() -> dict[str, Generator]:
    found = {"paddle": _wrapped(core.default_cpu_generator())}
    # Only the current device's, as the rank may have another device next time.
    if (device := paddle.device.get_device()) != "cpu":
        generator = paddle.Generator(device)
        found[f"paddle.{device.partition(':')[0]}"] = _wrapped(generator)
    return found


def _wrapped(generator: Any) -> Generator:
    def get() -> bytes:
        _, seed, offset, engine = generator.get_state().__getstate__()
        return json.dumps([seed, offset]).encode() + b"\n" + bytes(engine)

    def put(saved: bytes) -> None:
        head, _, engine = saved.partition(b"\n")
        device = generator.get_state().__getstate__()[0]
        state = core.GeneratorState.__new__(core.GeneratorState)
        state.__setstate__((device, *json.loads(head), list(engine)))
        generator.set_state(state)

    return Generator(get, put, generator.manual_seed)
