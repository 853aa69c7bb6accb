"""What each way of saving costs a model in training, and whether it saves the right step."""

from __future__ import annotations

import concurrent.futures
import contextlib
import shutil
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

import tiepoint
from tiepoint.pilot.exactness import compare
from tiepoint.pilot.training import Training

# The first is not counted, as it also gets the memory ready.
ROUNDS = 4


class Times(NamedTuple):
    """Seconds, each the median of the rounds."""

    pause: float  # in the call
    lost: float  # by which the call and the next step are longer than a step alone
    saved: float | None  # from the call until the files are synced


class _Started(NamedTuple):
    saved: concurrent.futures.Future[Any] | None = None
    before_update: Callable[[], object] = lambda: None


def _rounds(training: Training, start: Callable[[str], _Started]) -> Iterator[Times]:
    for number in range(ROUNDS):
        ended: concurrent.futures.Future[float] = concurrent.futures.Future()
        training.synchronize()
        begun = time.perf_counter()
        saved, before_update = start(str(number))
        pause = time.perf_counter() - begun
        if saved is not None:
            saved.add_done_callback(lambda _, at=ended: at.set_result(time.perf_counter()))  # type: ignore[misc]
        training.step(before_update)
        training.synchronize()
        lost = time.perf_counter() - begun - training.step_seconds
        if saved is not None:
            saved.result()
        yield Times(pause, max(lost, 0), None if saved is None else ended.result() - begun)


def _medians(rounds: list[Times]) -> Times:
    pause, lost, saved = zip(*rounds[1:], strict=True)
    median = statistics.median
    return Times(median(pause), median(lost), None if None in saved else median(saved))


def time_tiepoint(
    training: Training, folder: Path, method: str, *, overlap: bool = False, rescue: bool = False
) -> Times:
    """Raises a CorruptionError unless the last round's checkpoint is the state at its call."""

    def start(name: str) -> _Started:
        if method == "snapshot":
            ckpt.snapshot(name, **training.state, overlap=overlap)
            return _Started()
        if method == "save_async":
            return _Started(ckpt.save_async(name, **training.state, overlap=overlap))
        done: concurrent.futures.Future[Any] = concurrent.futures.Future()
        done.set_result(ckpt.save(name, **training.state))
        return _Started(done)

    rounds: list[Times] = []
    with tiepoint.Checkpointer(folder, rank=0, world_size=1, rescue=rescue) as ckpt:
        if method != "save":
            ckpt.prepare(**training.state)
        for times in _rounds(training, start):
            rounds.append(times)
            if len(rounds) < ROUNDS:
                expected = None  # so that two copies are never held
                expected = {name: tensor.clone() for name, tensor in training.tensors().items()}
                for info in ckpt.list():
                    ckpt.delete(info)
    assert expected is not None
    with tiepoint.Checkpointer(folder, rank=0, world_size=1) as ckpt:
        ckpt.load(str(ROUNDS - 1), **training.state)
    compare(training.tensors(), expected, method)
    return _medians(rounds)


def time_dcp(training: Training, folder: Path, *, overlap: bool = False) -> Times:
    def start(name: str) -> _Started:
        started: Any = dcp.async_save(  # type: ignore[attr-defined]
            training.tensors(), checkpoint_id=folder / name, async_stager=stager, no_dist=True
        )
        if overlap:
            return _Started(started.upload_completion, started.staging_completion.result)
        return _Started(started)

    is_cuda = next(training.model.parameters()).is_cuda
    options = StagingOptions(
        use_pinned_memory=is_cuda,
        use_shared_memory=False,
        use_async_staging=overlap,
        use_non_blocking_copy=is_cuda,
    )
    rounds = []
    with contextlib.closing(DefaultStager(options)) as stager, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is")
        try:
            for times in _rounds(training, start):
                rounds.append(times)
                shutil.rmtree(folder)
        except CheckpointException as error:  # It is no Exception.
            raise RuntimeError(f"DCP has failed: {error}") from error
    return _medians(rounds)
