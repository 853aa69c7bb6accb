"""The processes that jax.distributed.initialize has joined."""

from __future__ import annotations

import itertools
import sys
from typing import Any

from tiepoint._errors import UnavailableError
from tiepoint._launch.rendezvous import Broadcast

# All processes make their Checkpointers in the same order, and the service ends with the launch.
_meetings = itertools.count()


def joined() -> Any:
    """JAX's state, if it has joined others. It offers its key-value store in no public way."""
    state = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    return state if state is not None and state.client is not None else None


def meeting(rank: int, timeout: float) -> Broadcast:
    client, key = joined().client, f"tiepoint/{next(_meetings)}"

    def broadcast(message: bytes) -> bytes:
        try:
            if rank != 0:
                milliseconds = int(min(timeout * 1000, 2**31 - 1))
                return bytes(client.blocking_key_value_get_bytes(key, milliseconds))
            client.key_value_set_bytes(key, message)
        except RuntimeError as error:
            raise UnavailableError(f"JAX's processes could not meet: {error}") from error
        return message

    return broadcast
