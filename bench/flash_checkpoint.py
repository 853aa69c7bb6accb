"""DLRover's flash checkpoint, which keeps one copy of a job's state in an agent's memory."""

from __future__ import annotations

import contextlib
import importlib
import os
import shutil
import site
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from bench.shapes import RANKS
from bench.workload import State


def use_dlrover() -> None:
    """Imports it, which takes too long to leave inside a timing."""
    site.addsitedir(os.environ["DLROVER_PACKAGES"])
    # Under another role, the first rank forks an agent that dies with it.
    os.environ.update(ROLE_NAME="dlrover-trainer", DLROVER_LOG_LEVEL="ERROR")
    os.environ.pop("DLROVER_MASTER_ADDR", None)
    importlib.import_module("dlrover.trainer.torch.flash_checkpoint.ddp")


@contextlib.contextmanager
def agent(environment: Mapping[str, str]) -> Iterator[None]:
    """The part of `dlrover-run` that serves the ranks of one TORCHELASTIC_RUN_ID."""
    with subprocess.Popen([sys.executable, "-m", __name__], stdin=subprocess.PIPE, env=environment):
        yield


class Snapshots:
    """Of this rank's shards. All ranks call each method."""

    def __init__(self, folder: Path, state: State) -> None:
        use_dlrover()
        from dlrover.trainer.torch.flash_checkpoint import checkpointer, ddp

        self._checkpointer = ddp.DdpCheckpointer(str(folder), RANKS, RANKS)
        self._memory = checkpointer.StorageType.MEMORY
        self._shards = {name: tensor.to_local() for name, tensor in state.items()}
        self._taken = 0

    def take(self) -> None:
        self._taken += 1
        state = self._shards | {"taken": self._taken}
        self._checkpointer.save_checkpoint(self._taken, state, storage_type=self._memory)

    def check(self) -> None:
        """It skips a snapshot without an error if the agent is busy."""
        if self._checkpointer.load_checkpoint()["taken"] != self._taken:
            raise AssertionError("DLRover skipped the last snapshot")

    def load(self) -> None:
        stored = self._checkpointer.load_checkpoint()
        for name, shard in self._shards.items():
            shard.copy_(stored[name])


def _serve() -> None:
    use_dlrover()
    from dlrover.python.common.multi_process import SOCKET_TMP_DIR
    from dlrover.python.elastic_agent.torch.ckpt_saver import AsyncCheckpointSaver

    AsyncCheckpointSaver.start_async_saving_ckpt()
    sys.stdin.read()
    if saver := AsyncCheckpointSaver.get_ckpt_saver():
        saver.close()
    shutil.rmtree(Path(SOCKET_TMP_DIR, os.environ["TORCHELASTIC_RUN_ID"]))


if __name__ == "__main__":
    _serve()
