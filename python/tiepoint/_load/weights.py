"""Reader.weights, which documents it."""

from __future__ import annotations

import math
from collections.abc import Generator
from typing import Any

from tiepoint._core import dtypes as _dtypes, frameworks, layout as _layout
from tiepoint._core.state import Buffers
from tiepoint._load.source import Source

# Enough for many reads to be under way at once.
_BATCH_BYTES = 64 << 20


def in_files(
    source: Source, part: str, buffers: Buffers, timeout: float | None
) -> Generator[tuple[str, Any], None, None]:
    try:
        names, adapter = source.checkpoint.names_in_files(part), frameworks.for_new_tensors()
        batch, size = {}, 0
        for name in names:
            dtype, shape, *_ = source.tensors[part][name]
            batch[part, name] = _layout.allocate(dtype, shape, repr(name), adapter)
            size += math.prod(shape) * _dtypes.ITEM_SIZE[dtype]
            if size >= _BATCH_BYTES or name == names[-1]:
                source.read_all(batch, buffers, timeout)
                yield from ((place[1], batch.pop(place)) for place in list(batch))
                size = 0
    finally:
        source.close()
