"""Reader: one process's view of a run."""

from __future__ import annotations

import os
import time
from collections.abc import Generator, Mapping
from typing import Any, Literal

from tiepoint import _native
from tiepoint._core import arguments as _arguments
from tiepoint._core.state import Buffers
from tiepoint._errors import UsageError
from tiepoint._load import load as _load, weights as _weights
from tiepoint._load.source import Source
from tiepoint._reporting import EndlessWatch, Watch, log_copy, log_load
from tiepoint._results import Info, Loaded, info_from
from tiepoint._run import Run, reference


class Reader(Run):
    """What `tiepoint.open` returns. It joins no job, starts no server and needs no closing."""

    def __init__(
        self,
        target: _arguments.Target,
        *,
        timeout: float = 600,
        transport: _arguments.Transport = "auto",
        token: str | None = None,
    ) -> None:
        options = self._connect_options = _arguments.connect_options(timeout, transport, token)
        self._target = _arguments.target(target)
        self._timeout = float(timeout)
        self._run = _native.RunClient.connect(os.fsencode(self._target), options)

    def _client(self) -> _native.RunClient:
        return self._run

    def latest(self, *, with_state: bool = False) -> Info | None:
        """The newest commit that is neither diverged nor abandoned, or None in a new run.

        With `with_state`, it is the newest such that has an optimizer's state or `extra`.
        """
        with self._asking() as run:
            info = run.latest(bool(with_state))
        return None if info is None else info_from(info)

    def rollback(self, name: str | Info) -> Info:
        """Makes a checkpoint the latest, abandons those after it, and voids earlier snapshots.

        It deletes nothing, and is refused while a job trains on the run.
        """
        with self._asking() as run:
            return info_from(run.roll_back(reference(name)))

    def wait(self, after: Info | None = None, *, timeout: float | None = None) -> Info:
        """The next checkpoint after `after`, or the latest without it, as soon as there is one.

        Raises a TimeoutError after `timeout` seconds, which may be math.inf.
        """
        limit = _arguments.seconds(timeout) or self._timeout
        if after is not None:
            return next(self._commits(self._follower(after, hold=-1), limit))
        with EndlessWatch(self._connect_options, "waiting") as watch:
            target = os.fsencode(self._target)
            return info_from(_native.await_latest(target, self._connect_options, limit, watch))

    def follow(
        self, after: Info | None = None, *, hold: int = 4, timeout: float | None = None
    ) -> Generator[Info, None, None]:
        """Each commit on the run's line, from the oldest that there is or the one after `after`.

        From this call on, the one in hand and the next `hold` are not pruned, until the result is
        closed or dropped. It warns of commits that were lost all the same. It waits for the next
        for ever, or raises a TimeoutError after `timeout` seconds.
        """
        limit = _arguments.seconds(timeout)
        return self._commits(
            self._follower(after, _arguments.integer(hold, "hold", 0, 2**30)), limit
        )

    def mirror(
        self,
        target: _arguments.Target,
        *,
        keep_last: int | None = None,
        keep_best: int | None = None,
        best_metric: str | None = None,
        best_mode: Literal["min", "max"] = "min",
        keep_every: int | None = None,
        keep_state: int | None = None,
        timeout: float | None = None,
    ) -> Generator[Info, None, None]:
        """Copies each commit to the run `target` as the result is iterated, and yields the copy.

        It copies what `target` lacks, rollbacks too. It strips a copy whose source has been
        stripped, and then yields that copy again. The keep_ rules are those of Checkpointer, and
        touch only a mirror's copies. `timeout` is as for `follow`.
        """
        options, limit = _native.JobOptions(), _arguments.seconds(timeout)
        options.connect = self._connect_options
        _arguments.set_retention(
            options, keep_last, keep_best, best_metric, best_mode, keep_every, keep_state
        )
        ends = os.fsencode(self._target), os.fsencode(_arguments.target(target))
        return self._commits(_native.CommitStream.mirror_to(*ends, options), limit, copies=True)

    def _follower(self, after: Info | None, hold: int) -> _native.CommitStream:
        if after is not None and not isinstance(after, Info):
            raise UsageError(f"after must be an Info or None, not {after!r}")
        last = None if after is None else (after.sequence, round(after.time.timestamp() * 1e6))
        return _native.CommitStream.follow(
            os.fsencode(self._target), self._connect_options, hold, last
        )

    def _commits(
        self, stream: _native.CommitStream, limit: float | None, *, copies: bool = False
    ) -> Generator[Info, None, None]:
        try:
            while True:
                with EndlessWatch(
                    self._connect_options, "copying" if copies else "following"
                ) as watch:
                    info = info_from(stream.next(limit, watch))
                if copies:
                    log_copy(info)
                yield info
        finally:
            # A traceback would keep it, and so its lease.
            del stream

    def load(
        self,
        name: str | Info = "latest",
        model: Any = None,
        *,
        part: str | None = None,
        only: _arguments.Patterns | None = None,
        dtype: Any = None,
        optimizer: Any = None,
        parts: Mapping[str, Any] | None = None,
        extra: Mapping[Any, Any] | None = None,
        strict: bool = True,
        cast: bool = False,
        rename: _arguments.Rename = None,
        retie: bool = False,
        device_map: Any = None,
        offload_folder: _arguments.Target | None = None,
        timeout: float | None = None,
    ) -> Loaded:
        """As Checkpointer.load, in this process alone.

        Args:
            part: The further model to read in place of the main one.
            only: Patterns of the names to read. No other name is missing or unexpected.
            dtype: Without a model, the dtype in which to return floating-point tensors of 16 bits
                or more. Quantization scales stay as they are, and what the model's class keeps in
                float32 comes in that.
        """
        limit = _arguments.seconds(timeout)
        if dtype is not None and model is not None:
            raise UsageError("a model has its own dtypes; convert it, and pass cast=True")
        main_part = _arguments.text(part or "", "part")
        models = _arguments.models(model, optimizer, parts)
        if main_part and main_part in models:
            raise UsageError(f"give {main_part!r} in part= or in parts=, not both")
        wants_model = any(given is not None for given in (part, only, dtype))
        if "" in models or wants_model or (extra is None and parts is None):
            models = {main_part: models.pop("", (None, []))} | models
        request = _load.Request(
            models=models,
            main_part=main_part,
            extra=extra,
            takes_all_extra=all(given is None for given in (model, part, parts, only, extra)),
            strict=bool(strict),
            cast=bool(cast),
            rename=rename,
            retie=bool(retie),
            device_map=device_map,
            offload_folder=offload_folder,
            timeout=limit,
            only=None if only is None else _arguments.matcher(only, "only"),
            dtype=None if dtype is None else _arguments.float_dtype(dtype),
        )
        wanted, start = reference(name), time.monotonic()
        with Watch(self._connect_options, f"loading {wanted[0]!r}") as watch:
            loaded = _load.run(
                Source(self.checkpoint(name), self.checkpoint),
                request,
                Buffers(self._timeout),
                lambda opened, state, is_strict: opened.load(state, is_strict, limit, watch),
            )
        log_load(loaded.info, 0, start)
        self._issue_warnings()
        return loaded

    def weights(
        self, name: str | Info = "latest", *, part: str | None = None, timeout: float | None = None
    ) -> Generator[tuple[str, Any], None, None]:
        """A model's tensors under the names that its files have, as an inference engine takes them.

        Each is a new CPU tensor whose bytes have been checked. They are read about 64 MiB at a
        time. The checkpoint is not pruned from this call on, until the result is used up, closed
        or dropped.
        """
        limit, chosen = _arguments.seconds(timeout), _arguments.text(part or "", "part")
        source = Source(self.checkpoint(name).as_published(), self.checkpoint)
        source.require_part(chosen)
        return _weights.in_files(source, chosen, Buffers(self._timeout), limit)

    def __repr__(self) -> str:
        return f"<Reader for {self._target!r}>"


def open(
    target: _arguments.Target,
    *,
    timeout: float = 600,
    transport: _arguments.Transport = "auto",
    token: str | None = None,
) -> Reader:
    """Opens a run for one process, such as an evaluation job. The run need not exist yet.

    The arguments are those of Checkpointer.
    """
    return Reader(target, timeout=timeout, transport=transport, token=token)
