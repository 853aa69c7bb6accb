"""Types of the extension module, which python/binding defines."""

import builtins
from collections.abc import Callable
from typing import Any

class ConnectOptions:
    def __init__(self, timeout: float, grpc_only: bool, token: str, /) -> None: ...
    def take_warnings(self) -> list[bytes]: ...

def expand_home(path: bytes, /) -> bytes: ...

class JobOptions:
    rank: int
    world_size: int
    job_id: str
    coordinator: str
    single_host: bool
    advertised_host: str
    keep_last: int
    keep_best: int
    best_metric: str
    best_is_highest: bool
    keep_every: int
    connect: ConnectOptions

class SaveOptions:
    step: int | None
    metrics: dict[str, float]
    overwrite: bool
    max_file_size: int

class TieGroup:
    part: str
    names: list[str]

class Info:
    name: str
    path: bytes
    id: str
    sequence: int
    time: float
    step: int | None
    metrics: dict[str, float]
    world_size: int
    size: int
    parts: list[str]
    ties: list[TieGroup]
    pinned: bool
    copied: bool
    damage: bytes

class Loaded:
    unexpected: list[tuple[str, str]]
    unused_state: list[str]
    resized: list[list[int | str]]

class Memory:
    @staticmethod
    def indirect(source: object, /) -> Memory: ...
    @staticmethod
    def snapshot(address: int, /) -> Memory: ...

class State:
    def add_tensor(
        self,
        part: str,
        name: str,
        dtype: str,
        shape: tuple[int, ...],
        pieces: list[tuple[Any, ...]],
        may_differ: bool,
        store_copy: bool,
        /,
    ) -> None: ...
    def add_part(self, part: str, file_stem: str, /) -> None: ...
    def add_tie(self, part: str, names: list[str], claim: int, /) -> None: ...
    def add_file(self, path: str, contents: bytes, /) -> None: ...
    def set_values(self, tree: dict[Any, Any], /) -> None: ...

class Checkpoint:
    def info(self) -> Info: ...
    def tensors(self) -> list[tuple[str, str, str, tuple[int, ...], str, int]]: ...
    def values(self) -> Any: ...
    def read_per_rank(self, path: list[int | str], key: int | str, /) -> Any: ...
    def read_file(self, path: str, /) -> bytes: ...
    def load(self, state: State, strict: bool, timeout: float | None, /) -> Loaded: ...

class RunClient:
    @staticmethod
    def connect(target: bytes, options: ConnectOptions, /) -> RunClient: ...
    def list(self) -> builtins.list[Info]: ...
    def latest(self) -> Info | None: ...
    def open(self, name: str, /) -> Checkpoint: ...
    def verify(self, name: str, timeout: float | None, /) -> None: ...
    def delete(self, name: str, /) -> None: ...
    def prune(self, name: str, /) -> None: ...
    def pin(self, name: str, /) -> None: ...
    def unpin(self, name: str, /) -> None: ...

class PendingSave:
    def wait(self) -> Info: ...
    def cancel(self) -> None: ...

class Checkpointer:
    @staticmethod
    def join(
        target: bytes, options: JobOptions, broadcast: Callable[[bytes], bytes] | None, /
    ) -> Checkpointer: ...
    def save(
        self, name: str, state: State, options: SaveOptions, timeout: float | None, /
    ) -> Info: ...
    def save_async(
        self, name: str, state: State, options: SaveOptions, timeout: float | None, /
    ) -> PendingSave: ...
    def wait(self) -> None: ...
    def latest(self, timeout: float | None, /) -> Info | None: ...
    def open(self, name: str, timeout: float | None, /) -> Checkpoint: ...
    def load(
        self, checkpoint: Checkpoint, state: State, strict: bool, timeout: float | None, /
    ) -> Loaded: ...
    def abandon(self, label: str, message: str, /) -> None: ...
    def run(self) -> RunClient: ...
    def close(self, timeout: float | None, /) -> None: ...
