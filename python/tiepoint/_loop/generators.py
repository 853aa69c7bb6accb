"""A rank's global random generators, whose state goes with each step."""

from __future__ import annotations

import array
import hashlib
import json
import random
from collections.abc import Mapping

import numpy as np

from tiepoint._core import frameworks
from tiepoint._core.frameworks import Generator


def _python_state() -> bytes:
    version, words, gauss = random.getstate()
    return json.dumps([version, gauss]).encode() + b"\n" + array.array("I", words).tobytes()


def _set_python_state(state: bytes) -> None:
    head, _, words = state.partition(b"\n")
    version, gauss = json.loads(head)
    random.setstate((version, tuple(array.array("I", words)), gauss))


def _numpy_state() -> bytes:
    return json.dumps(np.random.get_state(legacy=False), default=np.ndarray.tolist).encode()


def _all() -> dict[str, Generator]:
    found = {
        "python": Generator(_python_state, _set_python_state, random.seed),
        "numpy": Generator(
            _numpy_state,
            lambda state: np.random.set_state(json.loads(state)),
            lambda seed: np.random.seed(seed % 2**32),
        ),
    }
    for framework in frameworks.in_use():
        found |= framework.generators()
    return found


def capture() -> dict[str, bytes]:
    return {name: generator.get() for name, generator in _all().items()}


def restore(states: Mapping[str, bytes], step: int) -> None:
    """A generator that has no entry in `states` is seeded from its present state and the step. So
    ranks that the program has seeded alike stay alike, others stay apart, and none repeats the
    first steps."""
    for name, generator in _all().items():
        if name in states:
            generator.set(states[name])
        else:
            digest = hashlib.blake2b(b"%d %b" % (step, generator.get()), digest_size=7).digest()
            generator.seed(int.from_bytes(digest, "little"))
