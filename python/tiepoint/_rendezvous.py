"""Brings rank 0's message, its address and token, to the other ranks once, at construction.

Neither way is a collective of the training job, and Ctrl-C interrupts both.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import os
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tiepoint._errors import StorageError, TimeoutError, UnavailableError, listing

Broadcast = Callable[[bytes], bytes]

# Ranks construct their Checkpointers in the same order, so this numbers them alike.
_store_rounds = itertools.count()


def _polls(timeout: float) -> Iterator[None]:
    """Yields at growing intervals until `timeout` has passed."""
    deadline, pause = time.monotonic() + timeout, 0.001
    yield
    while time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(pause * 1.5, 0.1)
        yield


def through_store(
    open_store: Callable[[], Any], rank: int, world_size: int, timeout: float
) -> Broadcast:
    """By torch.distributed's key-value store."""
    # torchrun keeps its store when it restarts the workers.
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    key = f"tiepoint/{restarts}/{next(_store_rounds)}"

    def broadcast(message: bytes) -> bytes:
        try:
            store = open_store()
            if rank == 0:
                store.set(key, message)
                return message
            for _ in _polls(timeout):
                if store.check([key]):
                    answer: bytes = store.get(key)
                    if store.add(key + "/readers", 1) == world_size - 1:
                        store.delete_key(key)
                        store.delete_key(key + "/readers")
                    return answer
        except RuntimeError as error:
            raise UnavailableError(f"the launcher's store failed: {error}") from error
        raise TimeoutError(f"rank 0 did not construct its Checkpointer within {timeout:g} s")

    return broadcast


def through_folder(run: str, job_id: str, rank: int, world_size: int, timeout: float) -> Broadcast:
    """By files in the run's folder, which all ranks must see.

    Each rank asks under a random name and takes only the answer of that name, so that what a dead
    job left behind is never believed.
    """
    folder = Path(run, ".tiepoint", "rendezvous")
    job = hashlib.sha256(f"{world_size} {job_id}".encode()).hexdigest()[:16]

    def broadcast(message: bytes) -> bytes:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if rank != 0:
                return _ask(folder / f"{job}-{rank}-{uuid.uuid4().hex}.ask", timeout)
            _answer(folder, job, message, world_size, timeout)
        except TimeoutError:  # It is an OSError too.
            raise
        except OSError as error:
            raise StorageError(
                f"the ranks cannot meet in the run's folder: {error}; pass coordinator=HOST:PORT"
            ) from error
        return message

    return broadcast


def _ask(question: Path, timeout: float) -> bytes:
    answer = question.with_suffix(".answer")
    question.touch()
    try:
        for _ in _polls(timeout):
            with contextlib.suppress(FileNotFoundError):
                return answer.read_bytes()
    finally:
        question.unlink(missing_ok=True)
        answer.unlink(missing_ok=True)
    raise TimeoutError(
        f"rank 0 did not answer in {question.parent} within {timeout:g} s; every rank must "
        "construct the Checkpointer and see that folder, or be given coordinator="
    )


def _answer(folder: Path, job: str, message: bytes, world_size: int, timeout: float) -> None:
    """Returns once every rank has taken its answer, which it shows by removing it."""
    waiting = set(range(1, world_size))
    unread: dict[Path, int] = {}
    try:
        for _ in _polls(timeout):
            # Listed first: a rank that has its answer may be asking for its next Checkpointer.
            questions = list(folder.glob(f"{job}-*.ask"))
            waiting -= {rank for answer, rank in unread.items() if not answer.exists()}
            if not waiting:
                return
            for question in questions:
                rank, answer = int(question.name.split("-")[1]), question.with_suffix(".answer")
                if rank in waiting and answer not in unread:
                    _write_privately(answer, message)
                    unread[answer] = rank
                    question.unlink(missing_ok=True)
    finally:
        for answer in unread:
            answer.unlink(missing_ok=True)
    raise TimeoutError(
        f"ranks {listing(sorted(waiting))} did not appear in {folder} within {timeout:g} s; every "
        "rank must construct the Checkpointer and see that folder, or be given coordinator="
    )


def _write_privately(path: Path, contents: bytes) -> None:
    partial = path.with_suffix(".partial")
    with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(contents)
    partial.replace(path)
