"""DLRover's flash checkpoint, which keeps one copy of a job's state in an agent's memory."""

from __future__ import annotations

import contextlib
import importlib
import os
import shutil
import site
import subprocess
import sys
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch.distributed.tensor import DTensor

from bench import timing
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
    command, pipe = [sys.executable, "-m", __name__], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment) as process:
        assert process.stdout is not None
        process.stdout.readline()
        yield


def agent_of_next_jobs() -> contextlib.AbstractContextManager[None]:
    """For the ranks that this process forks from now on."""
    os.environ["TORCHELASTIC_RUN_ID"] = uuid.uuid4().hex
    return agent(os.environ)


class Snapshots:
    """Of this rank's shards. All ranks call each method."""

    def __init__(self, folder: Path, state: State) -> None:
        use_dlrover()
        from dlrover.trainer.torch.flash_checkpoint import checkpointer, ddp

        self._checkpointer = ddp.DdpCheckpointer(str(folder), RANKS, RANKS)
        self._folder, self._types = folder, checkpointer.StorageType
        self._shards = {
            name: tensor.to_local() if isinstance(tensor, DTensor) else tensor
            for name, tensor in state.items()
        }
        self._taken = 0

    def take(self, *, to_disk: bool = False) -> None:
        self._taken += 1
        state = self._shards | {"taken": self._taken}
        kind = self._types.DISK if to_disk else self._types.MEMORY
        self._checkpointer.save_checkpoint(self._taken, state, storage_type=kind)

    def check(self) -> None:
        """It skips a snapshot without an error if the agent is busy."""
        if self._checkpointer.load_checkpoint()["taken"] != self._taken:
            raise AssertionError("DLRover skipped the last snapshot")

    def load(self) -> tuple[int, bool]:
        """Returns how many had been taken, and whether the last came from memory.

        A kill during a snapshot spoils the only copy, perhaps on some ranks alone. Then all must
        read the disk, which its own load leaves to each rank.
        """
        _, found = self._checkpointer._engine.get_state_dict_from_memory()
        stored = found.get("model_states")
        is_from_memory = all(timing.gather(bool(stored)))
        if not is_from_memory:
            stored = self._read()
        if stored:
            self._taken = stored["taken"]
            for name, shard in self._shards.items():
                shard.copy_(stored[name])
        return self._taken, is_from_memory

    def _read(self) -> State | None:
        tracker = self._folder / "dlrover_latest.txt"
        step = timing.gather(tracker.exists() and tracker.read_text().strip())[0]
        path = self._folder / f"{step}/rank_{os.environ['RANK']}.pt"
        return torch.load(path) if step else None


def _serve() -> None:
    use_dlrover()
    from dlrover.python.common.multi_process import SOCKET_TMP_DIR
    from dlrover.python.elastic_agent.torch.ckpt_saver import AsyncCheckpointSaver

    AsyncCheckpointSaver.start_async_saving_ckpt()
    print("serving", flush=True)
    sys.stdin.read()
    if saver := AsyncCheckpointSaver.get_ckpt_saver():
        saver.close()
    shutil.rmtree(Path(SOCKET_TMP_DIR, os.environ["TORCHELASTIC_RUN_ID"]))


if __name__ == "__main__":
    _serve()
