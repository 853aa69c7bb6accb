"""What `names=`, `config=` and `dtype=` make of a job's model, kept from one save to the next."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from tiepoint import _native
from tiepoint._core import arguments as _arguments, dtypes as _dtypes, frameworks
from tiepoint._core.assembly import Assembly
from tiepoint._core.model import Published
from tiepoint._core.state import NeedsFloat32
from tiepoint._errors import UsageError
from tiepoint._names import by_function
from tiepoint._names.inventory import Inventory, JobInventory
from tiepoint._names.traced import NotAMoveError, Traced

Names = Literal["published", "memory"] | by_function.Function
CONFIG_FILE = "config.json"


class Wishes(NamedTuple):
    """The three arguments, once checked."""

    function: by_function.Function | None = None
    config: str | None = None
    dtype: str | None = None

    @classmethod
    def of(cls, names: Names, config: Any, dtype: Any) -> Wishes:
        if not callable(names) and names not in ("published", "memory"):
            raise UsageError(f"names must be 'published', 'memory' or a function, not {names!r}")
        return cls(
            names if callable(names) else None,
            None if config is None else as_json(config),
            None if dtype is None else _arguments.float_dtype(dtype),
        )

    def need_inventory(self) -> bool:
        return self.function is not None or self.dtype is not None

    def applied_to(self, files: dict[str, bytes]) -> dict[str, bytes]:
        """The files that go with a model, with the config that is asked for."""
        config = self.config or files.get(CONFIG_FILE, b"").decode()
        if config and self.dtype is not None:
            config = _native.set_config_dtype(config, self.dtype) or config
        return files | {CONFIG_FILE: config.encode()} if config else files


def as_json(config: Any) -> str:
    if callable(getattr(config, "to_json_string", None)):
        return _arguments.text(config.to_json_string(), "config")
    if not isinstance(config, Mapping):
        raise UsageError(f"config must be a dict or a transformers config, not {config!r:.80}")
    try:
        return json.dumps(dict(config), indent=2) + "\n"
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"config cannot be written as JSON: {error}") from None


class Plan(NamedTuple):
    # None leaves the names to the model.
    published: Published | None = None
    # The dtype in the files, for each tensor that has another in memory.
    casts: Mapping[str, str] = {}
    keeps_originals: bool = False


class Publisher:
    def __init__(self, rank: int, world_size: int) -> None:
        self.inventory = JobInventory(rank, world_size)
        self._traced: tuple[Any, dict[str, Assembly], Published] | None = None
        self._cast: tuple[Any, dict[str, str]] | None = None

    def plan(
        self,
        wishes: Wishes,
        own: Inventory,
        library: str,
        needs_float32: Mapping[str, NeedsFloat32] | None,
    ) -> Plan:
        """The last two are as the model has them."""
        if not own.kinds:
            return Plan()
        job = self.inventory.around(own)
        made, published = None, None
        if wishes.function is not None:
            try:
                made, published = self._trace(wishes.function, job, library)
            except UsageError as error:
                # Until the ranks have met, the function may lack the others' tensors.
                if self.inventory.is_known or isinstance(error, NotAMoveError):
                    raise
        if wishes.dtype is None:
            return Plan(published)
        key = wishes, job.kinds, job.ties, needs_float32
        if self._cast is None or self._cast[0] != key:
            self._cast = key, _casts(wishes.dtype, wishes.config, job, needs_float32, made)
        return Plan(published, self._cast[1], job.has_state)

    def _trace(
        self, function: by_function.Function, job: Inventory, library: str
    ) -> tuple[dict[str, Assembly], Published]:
        key = function, job.kinds, job.ties
        if self._traced is None or self._traced[0] != key:
            made = by_function.trace(function, job, library)
            self._traced = key, made, by_function.publish(made, job)
        return self._traced[1:]


def _casts(
    dtype: str,
    config: str | None,
    job: Inventory,
    declared: Mapping[str, NeedsFloat32] | None,
    made: Mapping[str, Assembly] | None,
) -> dict[str, str]:
    """By the rule in convert/cast_rule.h."""
    in_float32: set[str] = set()
    if _dtypes.ITEM_SIZE[dtype] == 2:
        least = NeedsFloat32.IN_PLACE_OF_FLOAT16 if dtype == "float16" else NeedsFloat32.ALWAYS
        in_float32 = {name for name, level in (declared or {}).items() if level >= least}
        if declared is None and config is not None:
            made = made or {name: Traced.of(name, kind[1]) for name, kind in job.kinds.items()}
            shapes = {name: one.shape for name, one in made.items()}
            asked = frameworks.float32_of_class(json.loads(config), shapes, dtype) or ()
            in_float32 = {source for name in asked for source in made[name].sources()}
        in_float32.update(*(tie for tie in job.ties if in_float32.intersection(tie)))
    rows = [(name, _dtypes.STORED_NAME[kind[0]], kind[1]) for name, kind in job.kinds.items()]
    chosen = {n: "float32" if n in in_float32 else dtype for n in _native.castable_names(rows)}
    return {name: new for name, new in chosen.items() if new != job.kinds[name][0]}
