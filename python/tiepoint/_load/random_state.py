"""Random generators in `extra`, which a load sets in place since loaders and samplers hold them."""

from __future__ import annotations

import random
from typing import Any

import numpy as np

from tiepoint._core import compounds, frameworks


def kind_of(value: Any) -> str | None:
    """What the plain tree calls a generator of this class. None for anything else."""
    if type(value) in (random.Random, np.random.Generator, np.random.RandomState):
        return compounds.KIND_OF[type(value)]
    return next(filter(None, (one.generator_tag(value) for one in frameworks.in_use())), None)


def set_from(saved: Any, given: Any) -> Any:
    if isinstance(given, random.Random):
        given.setstate(saved.getstate())
    elif isinstance(given, np.random.Generator):
        given.bit_generator.state = saved.bit_generator.state
    elif isinstance(given, np.random.RandomState):
        given.set_state(saved.get_state(legacy=False))
    else:
        given.set_state(saved.get_state())
    return given
