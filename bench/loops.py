"""What each checkpointer does in a training loop that may be killed. All ranks make each call."""

from __future__ import annotations

import importlib
import pkgutil
import shutil
import sys
from pathlib import Path
from typing import Any, Protocol

import torch.distributed as dist

import tiepoint
from bench import flash_checkpoint, peers
from bench.workload import State


def import_all(*, with_peers: bool) -> None:
    """What a job would import in its first calls, which no row is to count."""
    names = [
        "torch._dynamo",
        "torch.distributed.checkpoint._fsspec_filesystem",
        "torch.utils.serialization.config",
    ]
    for framework in sys.modules.keys() & {"torch", "transformers"}:
        adapter = importlib.import_module(f"tiepoint._adapters.{framework}")
        names += [
            one.name for one in pkgutil.iter_modules(adapter.__path__, f"{adapter.__name__}.")
        ]
    for name in names:
        importlib.import_module(name)
    if "transformers" in sys.modules:
        # It fills a table on its first use, which is otherwise in from_pretrained.
        rules = importlib.import_module("transformers.conversion_mapping")
        rules.get_checkpoint_conversion_mapping("llama")
    if with_peers:
        flash_checkpoint.use_dlrover()


class Loop(Protocol):
    # Whether the state that `resume` has loaded came from memory.
    is_from_memory: bool

    def resume(self) -> int:
        """Loads the newest state, and returns its step. 0 in a new run."""

    def end_step(self, step: int) -> None: ...

    def wait(self) -> None:
        """Until what has been started would survive a kill."""


class Ours(tiepoint.Checkpointer):
    """The loop of `steps`, with a snapshot after each step that is not saved."""

    def __init__(self, folder: Path, model: Any, optimizer: Any = None, **options: Any) -> None:
        options.setdefault("rescue", True)
        super().__init__(folder, keep_last=2, **options)
        self._steps = self.steps(sys.maxsize, model, optimizer=optimizer)
        self.is_from_memory = False

    def load(self, *arguments: Any, **options: Any) -> tiepoint.Loaded:
        loaded = super().load(*arguments, **options)
        self.is_from_memory = loaded.info.in_memory
        return loaded

    def resume(self) -> int:
        return next(self._steps) - 1

    def end_step(self, step: int) -> None:
        next(self._steps)


class Dcp:
    """dcp.async_save with its cached stager, at the multiples of `save_every`."""

    is_from_memory = False

    def __init__(self, folder: Path, state: State, save_every: int) -> None:
        self._folder, self._state, self._save_every = folder, state, save_every
        self._saver = peers.DcpAsync(folder, state, cached=True)
        self._is_saving = False

    def resume(self) -> int:
        step = max(self._finished(), default=0)
        if step:
            peers.dcp.load(self._state, checkpoint_id=self._folder / str(step))
        return step

    def end_step(self, step: int) -> None:
        if step % self._save_every == 0:
            self.wait()
            saved = self._saver.start(str(step))
            self._is_saving = True
            if dist.get_rank() == 0:
                saved.add_done_callback(self._prune)

    def wait(self) -> None:
        if self._is_saving:
            self._saver.wait()

    def _finished(self) -> list[int]:
        return sorted(int(path.parent.name) for path in self._folder.glob("*/.metadata"))

    def _prune(self, _: object) -> None:
        for step in self._finished()[:-2]:
            shutil.rmtree(self._folder / str(step), ignore_errors=True)


class Dlrover:
    """A snapshot after each step, which also goes to the disk at the multiples of `save_every`."""

    def __init__(self, folder: Path, state: State, save_every: int = sys.maxsize) -> None:
        self._snapshots, self._save_every = flash_checkpoint.Snapshots(folder, state), save_every
        self.is_from_memory = False

    def resume(self) -> int:
        step, self.is_from_memory = self._snapshots.load()
        return step

    def end_step(self, step: int) -> None:
        self._snapshots.take(to_disk=step % self._save_every == 0)

    def wait(self) -> None:
        pass
