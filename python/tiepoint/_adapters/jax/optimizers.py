"""The optimizers of Flax NNX. Each is stored whole, with its leaves under their paths."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tiepoint._adapters.jax import trees
from tiepoint._core.model import Model
from tiepoint._core.tree import OPTIMIZER_RECORD_KEY, Node
from tiepoint._errors import LayoutError, listing
from tiepoint._load import optimizer_entries
from tiepoint._load.load_model import Context, ModelNames
from tiepoint._save.encode import Encoder

# In the optimizer's record.
_LEAVES = "leaves"


def encode(
    given: list[Any], _: Model, part: str, __: Callable[[list[str]], str], encoder: Encoder
) -> dict[str, Node]:
    for number, optimizer in enumerate(given):
        path = (OPTIMIZER_RECORD_KEY, part, number)
        encoder.put(path, {_LEAVES: encoder.entries(trees.Flat.of(optimizer).leaves, path)})
    return {}


def plan_loads(given: list[Any], model: ModelNames, context: Context) -> list[_Load]:
    return [_Load(one, (model.part, number), context) for number, one in enumerate(given)]


class _Load:
    """A load.OptimizerLoad."""

    def __init__(self, optimizer: Any, place: tuple[str, int], context: Context) -> None:
        source, self._flat = context.source, trees.Flat.of(optimizer)
        saved = optimizer_entries.record_of(source, *place)[0].get(_LEAVES, {})
        self.claimed: list[str] = []
        self.missing = [name for name in self._flat.leaves if name not in saved]
        spare = [name for name in saved if name not in self._flat.leaves]
        if spare and context.is_strict and not self.missing:
            raise LayoutError(
                f"the checkpoint {source.info.name!r} holds {listing(spare)}, which the optimizer "
                "lacks; pass strict=False to load the rest"
            )
        self._finishes = {
            name: context.restorer.plan(saved[name], leaf, (OPTIMIZER_RECORD_KEY, *place, name))
            for name, leaf in self._flat.leaves.items()
            if name in saved
        }

    def finish(self) -> None:
        self._flat.rebuild({name: finish() for name, finish in self._finishes.items()})

    def drop(self, dropped: list[Any], kept: Any) -> None:
        """No tree is tied again."""
