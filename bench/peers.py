"""The other checkpointers. Each save is timed until its files are durable."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import fsspec
import torch.distributed as dist
from torch.distributed import checkpoint
from torch.distributed.checkpoint import staging

from bench import timing
from bench.timing import Contender
from bench.workload import State

dcp: Any = checkpoint


def _saving(folder: Path, save: Callable[[], object]) -> Contender:
    def work() -> None:
        save()
        timing.make_durable(folder)

    return timing.timed(work, after=lambda: timing.remove(folder))


def dcp_sharded(folder: Path, state: Callable[[], State]) -> Contender:
    return _saving(folder, lambda: dcp.save(state(), checkpoint_id=folder))


def dcp_unified(folder: Path, state: State) -> Contender:
    def save() -> None:
        writer = dcp.HuggingFaceStorageWriter(
            str(folder), save_distributed=True, enable_consolidation=True
        )
        dcp.save(state, storage_writer=writer)

    return _saving(folder, save)


def dcp_s3(url: str, state: State) -> Contender:
    """Given a URL, DCP writes through fsspec."""

    def clear() -> None:
        store = fsspec.filesystem("s3")
        store.invalidate_cache()
        timing.on_first_rank(lambda: store.rm(url, recursive=True))

    return timing.timed(lambda: dcp.save(state, checkpoint_id=url), after=clear)


def dcp_load(folder: Path, state: State) -> Contender:
    return timing.timed(
        lambda: dcp.load(state, checkpoint_id=folder), before=lambda: timing.evict(folder)
    )


class DcpAsync:
    """dcp.async_save, with a process group of its own as it needs beside a training loop."""

    def __init__(self, folder: Path, state: State, *, cached: bool) -> None:
        self._folder, self._state = folder, state
        self._group = dist.new_group(backend="gloo")
        self._options: dict[str, object] = {}
        if cached:
            # It keeps its buffers from save to save. Pinning them needs a GPU.
            self._options["async_stager"] = staging.DefaultStager(
                staging.StagingOptions(
                    use_pinned_memory=False,
                    use_shared_memory=False,
                    use_async_staging=False,
                    use_non_blocking_copy=False,
                )
            )

    def start(self, subfolder: str = "") -> Future[object]:
        future: Future[object] = dcp.async_save(
            self._state,
            checkpoint_id=self._folder / subfolder,
            process_group=self._group,
            **self._options,
        )
        self._future = future
        return future

    def wait(self) -> None:
        self._future.result()

    def clear(self) -> None:
        self.wait()
        timing.remove(self._folder)


def _manager() -> Any:
    from torch_checkpointing import CheckpointManager
    from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig

    config = CheckpointManager.Config.with_sync_save()
    # Its direct writes are not aligned, and ext4 refuses them.
    config.storage_config = LocalFileSystemStorageConfig(use_direct_io=False)
    return config.build()


def torch_checkpointing_save(folder: Path, state: State) -> Contender:
    manager = _manager()
    return _saving(folder, lambda: manager.save(str(folder), {"model": state}))


def torch_checkpointing_load(folder: Path, state: State) -> Contender:
    manager = _manager()
    manager.save(str(folder), {"model": state})
    timing.make_durable(folder)
    return timing.timed(
        lambda: manager.load(str(folder), into={"model": state}),
        before=lambda: timing.evict(folder),
    )
