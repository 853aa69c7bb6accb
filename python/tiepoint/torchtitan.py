"""torchtitan's checkpoints, under the names that from_pretrained opens.

config.checkpointer = tiepoint.torchtitan.CheckpointManager.Config(interval=500)
"""

import torchtitan

from tiepoint._core import versions as _versions

_versions.require(torchtitan)

from tiepoint._adapters.torchtitan.manager import CheckpointManager  # noqa: E402

__all__ = ["CheckpointManager"]
