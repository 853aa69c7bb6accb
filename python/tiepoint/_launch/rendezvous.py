"""Brings rank 0's message, its address and token, to the other ranks once, at construction.

Neither way is a collective of the training job, and Ctrl-C interrupts both. A store or a folder may
outlive a launch, and launchers give no count of restarts that all ranks agree on. So a rank takes
only a message that rank 0 wrote after that rank had asked.
"""

from __future__ import annotations

import atexit
import collections
import contextlib
import dataclasses
import errno
import hashlib
import json
import math
import os
import re
import stat
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tiepoint._errors import StorageError, TimeoutError, UnavailableError, listing
from tiepoint._native import PRIVATE_FOLDER

Broadcast = Callable[[bytes], bytes]

# Waiting ranks slow down so that together they look no more often than this in a second.
_LOOKS_PER_SECOND = 10_000


def _polls(timeout: float, ranks: int = 1) -> Iterator[None]:
    """Yields at growing intervals until `timeout` has passed. `ranks` poll at once."""
    longest = max(0.1, ranks / _LOOKS_PER_SECOND)
    deadline, pause = time.monotonic() + timeout, longest / 100
    yield
    while (left := deadline - time.monotonic()) > 0:
        time.sleep(min(pause, left))
        pause = min(pause * 1.5, longest)
        yield


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:16]


# The meeting in a key-value store:
#  1. A rank draws a ticket from a counter that is never reset.
#  2. Rank 0 reads the counter, and then posts a board with that number and its open offers. A
#     thread repeats this while an offer is open, so that rank 0's constructor waits for nobody.
#  3. A rank believes a board whose number has reached its ticket, since a dead rank 0 cannot have
#     read that. It takes its offer, and adds one to the offer's count.
#  4. Rank 0 withdraws an offer that all have taken, and deletes its count. It also deletes the
#     counts of the board that it replaces. Only the counter and the board stay.

# How long a rank 0 that is exiting goes on posting for ranks that have not come yet.
_EXIT_SECONDS = 10.0
# How long a thread waits for an offer for its own target before it goes by order alone.
_OTHER_TARGET_SECONDS = 5.0
# Older offers, which some rank has passed over, are withdrawn.
_MOST_OFFERS = 64


class _Turn(NamedTuple):
    """Which of a rank's Checkpointers this is."""

    number: int
    target: str
    number_for_target: int
    on_main_thread: bool


@dataclasses.dataclass
class _Board:
    author: str = ""
    tickets: int = 0
    # By a random name: a _Turn, and the message in hexadecimal.
    offers: dict[str, tuple[Any, str]] = dataclasses.field(default_factory=dict)

    def text(self) -> str:
        return json.dumps(dataclasses.asdict(self))


class _StoreMeetings:
    """One rank's part in the meetings under one prefix of a store. Threads may share it."""

    def __init__(self, prefix: str, world_size: int) -> None:
        self._prefix, self._world_size = prefix, world_size
        self._tickets_key, self._board_key = f"{prefix}/tickets", f"{prefix}/board"
        self._lock = threading.Lock()
        self._turns: collections.Counter[str] = collections.Counter()
        # Of rank 0:
        self._board = _Board(uuid.uuid4().hex)
        self._posted = ""
        self._is_reposting = False
        # Of the others:
        self._known_author = ""
        self._taken: collections.deque[str] = collections.deque(maxlen=_MOST_OFFERS)

    def next_turn(self, target: str) -> _Turn:
        key, on_main_thread = _digest(target), threading.current_thread() is threading.main_thread()
        with self._lock:
            self._turns[key] += 1
            return _Turn(self._turns.total(), key, self._turns[key], on_main_thread)

    def offer(self, store: Any, turn: _Turn, message: bytes) -> None:
        with self._lock:
            offers = self._board.offers
            offers[uuid.uuid4().hex] = turn, message.hex()
            for name in list(offers)[:-_MOST_OFFERS]:
                del offers[name]
            for name in self._read(store).offers.keys() - offers.keys():
                store.delete_key(self._count_key(name))
            self._board.tickets = store.add(self._tickets_key, 0)
            self._posted = self._board.text()
            store.set(self._board_key, self._posted)
            if not self._is_reposting:
                self._start_reposting(store)

    def take(self, store: Any, turn: _Turn, timeout: float) -> bytes:
        ticket = store.add(self._tickets_key, 1)
        patient_until = time.monotonic() + min(_OTHER_TARGET_SECONDS, timeout / 2)
        cause = ""
        for _ in _polls(timeout, self._world_size):
            board = self._read(store)
            if board.tickets < ticket:
                continue
            # A worker can outlive a killed agent, and must not join the launch that follows.
            if self._known_author not in ("", board.author):
                cause = "; another rank 0 has appeared, so this process is of an earlier launch"
                continue
            with self._lock:
                name = self._choose(board, turn, time.monotonic() < patient_until)
                if name is None:
                    continue
                self._known_author = board.author
                self._taken.append(name)
            if store.add(self._count_key(name), 1) == self._world_size - 1:
                self._await_withdrawal(store, name)
            return bytes.fromhex(board.offers[name][1])
        raise TimeoutError(f"rank 0 did not construct its Checkpointer within {timeout:g} s{cause}")

    def _await_withdrawal(self, store: Any, offer: str) -> None:
        """So that rank 0's thread is done with the store before the job can go on to close it."""
        with contextlib.suppress(RuntimeError):
            for _ in _polls(1):
                if offer not in self._read(store).offers:
                    return

    def _choose(self, board: _Board, own: _Turn, is_patient: bool) -> str | None:
        """Goes by target, as threads keep no order; then by order, as ranks' paths may differ."""
        turns = {n: _Turn(*turn) for n, (turn, _) in board.offers.items() if n not in self._taken}
        for name, turn in turns.items():
            if (turn.target, turn.number_for_target) == (own.target, own.number_for_target):
                return name
        for name, turn in turns.items():
            is_ordered = turn.on_main_thread and own.on_main_thread
            if turn.number == own.number and (is_ordered or not is_patient):
                return name
        return None

    def _count_key(self, offer: str) -> str:
        return f"{self._prefix}/taken/{offer}"

    def _read(self, store: Any) -> _Board:
        if not store.check([self._board_key]):
            return _Board()
        return _Board(**json.loads(store.get(self._board_key)))

    def _start_reposting(self, store: Any) -> None:
        # A wait of the training job's blocks its connection, perhaps for a rank that waits for us.
        with contextlib.suppress(RuntimeError):  # A store written in Python may have no clone.
            store = store.clone()
        stopped = threading.Event()

        def repost() -> None:
            for _ in _polls(math.inf):
                with self._lock:
                    try:
                        self._is_reposting = not stopped.is_set() and self._repost(store)
                    except RuntimeError:  # The ranks that wait report the store's failure.
                        self._is_reposting = False
                    if not self._is_reposting:
                        break
            atexit.unregister(stop)

        # The interpreter must not end while the thread is inside torch.
        def stop() -> None:
            thread.join(_EXIT_SECONDS)
            stopped.set()
            thread.join(_EXIT_SECONDS)

        thread = threading.Thread(target=repost, name="tiepoint-rendezvous", daemon=True)
        atexit.register(stop)
        thread.start()
        self._is_reposting = True

    def _repost(self, store: Any) -> bool:
        """Returns whether any offer is still open."""
        board = self._board
        # Read first, so that no ticket is shown an offer that all had taken before it was drawn.
        board.tickets = store.add(self._tickets_key, 0)
        for name in list(board.offers):
            if store.add(self._count_key(name), 0) >= self._world_size - 1:
                store.delete_key(self._count_key(name))
                del board.offers[name]
        text = board.text()
        if store.compare_set(self._board_key, self._posted, text) != text.encode():
            # A later launch's rank 0 has replaced the board.
            while board.offers:
                store.delete_key(self._count_key(board.offers.popitem()[0]))
        self._posted = text
        return bool(board.offers)


# By store, and then by process, rank and prefix. A new process group starts afresh.
_store_meetings: weakref.WeakKeyDictionary[Any, dict[tuple[int, int, str], _StoreMeetings]] = (
    weakref.WeakKeyDictionary()
)


def through_store(
    open_store: Callable[[], Any],
    target: str,
    job_id: str,
    rank: int,
    world_size: int,
    timeout: float,
) -> Broadcast:
    """By torch.distributed's key-value store. `open_store` gives the same object each time."""
    prefix = f"tiepoint/{_digest(job_id)}"

    def broadcast(message: bytes) -> bytes:
        try:
            store = open_store()
            meetings = _store_meetings.setdefault(store, {}).setdefault(
                (os.getpid(), rank, prefix), _StoreMeetings(prefix, world_size)
            )
            turn = meetings.next_turn(target)
            if rank != 0:
                return meetings.take(store, turn, timeout)
            meetings.offer(store, turn, message)
        except RuntimeError as error:
            raise UnavailableError(f"the launcher's store failed: {error}") from error
        return message

    return broadcast


# The meeting in a folder. NFS remembers for up to a minute that a name was missing, until the
# folder is opened and listed. So every look for another host's file is a listing.

# Each further group of ranks has a subfolder, which keeps those listings short.
_RANKS_PER_FOLDER = 128
_MEETING_FILE = re.compile(r"([0-9a-f]{16})-([0-9]{1,10})-[0-9a-z]{1,32}\.(ask|answer|partial)")
# An older file is a dead launch's, whatever its job.
_LITTER_SECONDS = 24 * 3600


class _Folder(NamedTuple):
    """An open folder. Files are made and removed by its descriptor, so never through a link."""

    path: Path
    descriptor: int
    # The run's own owner and mode. Another rank may not have given a new parent those yet.
    run: os.stat_result

    def names(self) -> set[str]:
        # By path, since it is the opening that makes NFS ask the server.
        return set(os.listdir(self.path))

    def read(self, name: str) -> bytes:
        with open(os.open(name, os.O_RDONLY | os.O_NOFOLLOW, dir_fd=self.descriptor), "rb") as file:
            return file.read()

    def create(self, name: str, contents: bytes = b"") -> None:
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        with open(os.open(name, flags, 0o600, dir_fd=self.descriptor), "wb") as file:
            file.write(contents)

    def rename(self, old: str, new: str) -> None:
        os.replace(old, new, src_dir_fd=self.descriptor, dst_dir_fd=self.descriptor)

    def discard(self, name: str) -> None:
        # What stays is never believed, so a failure does no harm.
        with contextlib.suppress(OSError):
            os.unlink(name, dir_fd=self.descriptor)


def through_folder(run: str, job_id: str, rank: int, world_size: int, timeout: float) -> Broadcast:
    """By files in the run's folder, which all ranks must see.

    Each rank asks under a random name and takes only the answer of that name, so that what a dead
    job left behind is never believed.
    """
    job = _digest(f"{world_size} {job_id}")

    def broadcast(message: bytes) -> bytes:
        try:
            with contextlib.ExitStack() as opened:
                folder = opened.enter_context(_open_run(Path(run)))
                for name in (PRIVATE_FOLDER, "rendezvous"):
                    folder = opened.enter_context(_open_private(folder, name))
                if rank == 0:
                    _answer(folder, job, message, world_size, timeout)
                    return message
                folder = opened.enter_context(_open_group(folder, rank // _RANKS_PER_FOLDER))
                return _ask(folder, f"{job}-{rank}-{uuid.uuid4().hex}", world_size, timeout)
        except TimeoutError:  # It is an OSError too.
            raise
        except OSError as error:
            raise StorageError(
                f"the ranks cannot meet in the run's folder: {error}; pass coordinator=HOST:PORT"
            ) from error

    return broadcast


def _refresh(path: Path) -> None:
    # A folder on the way may allow passing and not listing.
    with contextlib.suppress(PermissionError):
        os.listdir(path)


def _make_folders(path: Path) -> None:
    if path.is_dir() or path == path.parent:
        return
    _make_folders(path.parent)
    with contextlib.suppress(FileExistsError):
        path.mkdir()
    _refresh(path.parent)


@contextlib.contextmanager
def _open_run(path: Path) -> Iterator[_Folder]:
    _make_folders(path)
    descriptor = os.open(path, os.O_PATH | os.O_DIRECTORY)
    try:
        yield _Folder(path, descriptor, os.fstat(descriptor))
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _open_private(parent: _Folder, name: str) -> Iterator[_Folder]:
    """Makes the folder if it is missing, and refuses a link."""
    path, is_new = parent.path / name, False
    if not os.path.lexists(path):
        with contextlib.suppress(FileExistsError):
            os.mkdir(name, dir_fd=parent.descriptor)
            is_new = True
        _refresh(parent.path)
    try:
        flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
        descriptor = os.open(name, flags, dir_fd=parent.descriptor)
    except OSError as error:
        reason = "a symbolic link, where a folder must be" if path.is_symlink() else error.strerror
        raise OSError(error.errno, reason, str(path)) from None
    try:
        if is_new:
            _inherit_access(descriptor, parent.run)
        yield _Folder(path, descriptor, parent.run)
    finally:
        os.close(descriptor)


def _inherit_access(descriptor: int, parent: os.stat_result) -> None:
    """So that one job by root, or under a strict umask, does not lock the run's owner out."""
    if parent.st_mode & stat.S_ISVTX:
        return
    # Only root may give a folder away, and some file systems have neither owners nor modes.
    for owner, group in ((-1, parent.st_gid), (parent.st_uid, -1)):
        with contextlib.suppress(OSError):
            os.fchown(descriptor, owner, group)
    with contextlib.suppress(OSError):
        os.fchmod(descriptor, stat.S_IMODE(parent.st_mode))


def _open_group(folder: _Folder, group: int) -> contextlib.AbstractContextManager[_Folder]:
    return _open_private(folder, f"ranks-{group}") if group else contextlib.nullcontext(folder)


def _ask(folder: _Folder, stem: str, world_size: int, timeout: float) -> bytes:
    question, answer = f"{stem}.ask", f"{stem}.answer"
    folder.create(question)
    try:
        for _ in _polls(timeout, world_size):
            if answer in folder.names():
                # Rank 0 may have just given up.
                with contextlib.suppress(FileNotFoundError):
                    return folder.read(answer)
    finally:
        folder.discard(question)
        folder.discard(answer)
    raise TimeoutError(
        f"rank 0 did not answer in {folder.path} within {timeout:g} s; every rank must "
        "construct the Checkpointer and see that folder, or be given coordinator="
    )


def _answer(top: _Folder, job: str, message: bytes, world_size: int, timeout: float) -> None:
    """Returns once every rank has taken its answer, which it shows by removing it."""
    waiting = set(range(1, world_size))
    # By group: the answers that were written, and their ranks.
    answers: dict[int, dict[str, int]] = {rank // _RANKS_PER_FOLDER: {} for rank in waiting}
    try:
        for _ in _polls(timeout):
            for group in {rank // _RANKS_PER_FOLDER for rank in waiting}:
                with _open_group(top, group) as folder:
                    _answer_group(folder, job, message, waiting, answers[group])
            if not waiting:
                return
    finally:
        for group, written in answers.items():
            with contextlib.suppress(OSError), _open_group(top, group) as folder:
                for name in folder.names():
                    if name in written or _is_litter(folder, name):
                        folder.discard(name)
    raise TimeoutError(
        f"ranks {listing(sorted(waiting))} did not appear in {top.path} within {timeout:g} s; "
        "every rank must construct the Checkpointer and see that folder, or be given coordinator="
    )


def _answer_group(
    folder: _Folder, job: str, message: bytes, waiting: set[int], answers: dict[str, int]
) -> None:
    # Listed first: a rank that has its answer may be asking for its next Checkpointer.
    files = [match for name in folder.names() if (match := _MEETING_FILE.fullmatch(name))]
    waiting.difference_update(answers[name] for name in answers.keys() - folder.names())
    for file in files:
        question, rank = file[0], int(file[2])
        answer = question.removesuffix(".ask") + ".answer"
        if (file[1], file[3]) != (job, "ask") or rank not in waiting or answer in answers:
            continue
        partial = f"{job}-0-{uuid.uuid4().hex}.partial"
        try:
            folder.create(partial, message)
            folder.rename(partial, answer)
        except OSError as error:
            folder.discard(partial)
            if error.errno != errno.EISDIR:  # A stray folder, which no rank waits for.
                raise
            continue
        answers[answer] = rank
        folder.discard(question)


def _is_litter(folder: _Folder, name: str) -> bool:
    if not _MEETING_FILE.fullmatch(name):
        return False
    try:
        return time.time() - os.lstat(name, dir_fd=folder.descriptor).st_mtime > _LITTER_SECONDS
    except FileNotFoundError:
        return False
