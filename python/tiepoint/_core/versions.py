"""The releases of other libraries whose private parts the integrations rely on."""

from __future__ import annotations

import re
from typing import Any

from tiepoint._errors import UsageError

# From the first release to the first that is no longer supported.
# docs/reference/integrations.md repeats it.
_SUPPORTED = {
    "accelerate": ((1, 12), (2, 0)),
    "deepspeed": ((0, 20), (0, 21)),
    "jax": ((0, 12), (1, 0)),
    "lightning": ((2, 6), (3, 0)),
    "megatron.core": ((0, 16), (0, 22)),
    "paddle": ((3, 3), (4, 0)),
    "torch": ((2, 9), (3, 0)),
    "torchtitan": ((0, 4), (0, 5)),
    "transformers": ((4, 57), (6, 0)),
    "vllm": ((0, 32), (0, 37)),
}


def require(library: Any) -> None:
    """Refuses a module of a release that is not supported."""
    first, end = _SUPPORTED[library.__name__]
    version = tuple(map(int, re.findall(r"\d+", library.__version__)[:2]))
    # Paddle calls a build from its main branch 0.0.0.
    if version != (0, 0) and not first <= version < end:
        raise UsageError(
            f"this integration does not support {library.__name__} {library.__version__}; install "
            f"a release from {first[0]}.{first[1]} up to, but not including, {end[0]}.{end[1]}"
        )
