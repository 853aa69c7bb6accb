"""Checkpointer.steps, which documents it. It makes only public calls."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

from tiepoint._core import arguments as _arguments, frameworks
from tiepoint._core.model import describe
from tiepoint._errors import Error, Stopped, UsageError
from tiepoint._load.offered import instead_of_lost
from tiepoint._loop import generators, immutable
from tiepoint._loop.rewind import Rewind
from tiepoint._per_rank import PerRank
from tiepoint._results import Info
from tiepoint._save import attachments
from tiepoint._save.gather import Request, check

# The entry of `extra` that has each rank's generators.
RANDOM_KEY = "tiepoint.random"
_FOR_LOAD = {"strict", "cast"}
_OPTIONS = {*Request._fields, *_FOR_LOAD, "timeout", "overlap"} - {"step", "replaces"}


class Loop:
    def __init__(self, checkpointer: Any, rewind: Rewind, arguments: dict[str, Any]) -> None:
        if unknown := arguments.keys() - _OPTIONS:
            raise UsageError(f"steps() takes no argument {min(unknown)!r}")
        self._checkpointer, self._rewind = checkpointer, rewind
        self._extra = _arguments.extra(arguments.pop("extra"))
        if RANDOM_KEY in self._extra:
            raise UsageError(f"the key {RANDOM_KEY!r} of extra is reserved; choose another")
        _arguments.seconds(arguments.get("timeout"))
        self._metrics = arguments.pop("metrics")
        self._overlap = bool(arguments.pop("overlap", False))
        self._state = {key: arguments.pop(key) for key in ("model", "optimizer", "parts")}
        self._given = self._state | {"extra": self._extra}
        immutable.check(self._given)
        self._for_load = {key: arguments.pop(key) for key in _FOR_LOAD & arguments.keys()}
        self._options = arguments

    def run(
        self, last: int, notices: Callable[[], contextlib.AbstractContextManager[None]]
    ) -> Iterator[int]:
        checkpointer = self._checkpointer
        checkpointer.begin_training()
        step = self._resume(last)
        self._rewind.take()
        first_checks = [one.watch_step(self._given) for one in frameworks.in_use()]
        with notices():
            while (step := step + 1) <= last:
                yield step
                if (earlier := self._rewind.take()) is not None:
                    step, first_checks = earlier, []
                    continue
                while first_checks:
                    first_checks.pop()()
                is_due = checkpointer.should_save(step)
                if step == last or checkpointer.should_stop():
                    checkpointer.save(**self._to_save(step))
                elif is_due:
                    checkpointer.save_async(**self._to_save(step), overlap=self._overlap)
                elif checkpointer.rescues:
                    checkpointer.snapshot(**self._arguments(step), overlap=self._overlap)
                if checkpointer.should_stop():
                    raise Stopped(step)

    def _resume(self, last: int) -> int:
        """Returns the last step that has been made."""
        checkpointer = self._checkpointer
        info, random = self._load_newest()
        done = 0 if info is None else info.step or 0
        if done < last:
            self._check()
        if info is not None:
            generators.restore(random, done)
        if info is not None and info.in_memory and done >= last:
            # No step is left, but training has finished only once the snapshot is committed.
            committed = checkpointer.latest(with_state=True)
            if committed is None or committed.step != done:
                checkpointer.save(**self._to_save(done))
        return done

    def _load_newest(self) -> tuple[Info | None, Mapping[str, bytes]]:
        info = self._checkpointer.latest(with_state=True, in_memory=True)
        try:
            return info, self._load(info)
        except Error as error:
            info = instead_of_lost(self._checkpointer, info, error)
        return info, self._load(info)

    def _load(self, info: Info | None) -> Mapping[str, bytes]:
        """Returns this rank's random state, if the checkpoint has that."""
        if info is None:
            return {}
        if info.step is None:
            raise UsageError(
                f"the run's latest checkpoint, {info.name!r}, was saved without step=, so steps() "
                "cannot tell where to go on; load it, and save it with its step"
            )
        # With any other value, a load would refuse a checkpoint that `save` has made.
        random: PerRank[dict[str, bytes] | None] = PerRank(None, on_resize="keep")
        extra = {**self._extra, RANDOM_KEY: random}
        loaded = self._checkpointer.load(
            info,
            **self._state,
            **self._for_load,
            extra=extra,
            rename=self._stored_to_own_names(),
            timeout=self._options.get("timeout"),
        )
        immutable.take(self._given, loaded, extra)
        if isinstance(self._extra, MutableMapping):
            self._extra.update({key: extra[key] for key in self._extra})
        return random.value or {}

    def _stored_to_own_names(self) -> dict[str, str] | None:
        if (rename := self._options.get("rename")) is None:
            return None
        models = [describe(one or {}) for one, _ in _arguments.models(**self._state).values()]
        names = [name for model in models for name in (*model.tensors, *model.values)]
        return {stored: own for own, stored in _arguments.renamed(set(names), rename).items()}

    def _check(self) -> None:
        """Raises now what the first save would, or the lack of memory for it."""
        with self._checkpointer.preparing():
            self._attach_tokenizer()
            arguments = self._arguments(0)
            given = {key: arguments[key] for key in Request._fields if key in arguments}
            check(given, self._checkpointer.world_size)
            if self._checkpointer.rescues:
                wishes = {key: given[key] for key in ("names", "config", "dtype") if key in given}
                self._checkpointer.prepare(**self._state, extra=self._extra, **wishes)

    def _attach_tokenizer(self) -> None:
        """Writes the tokenizer out once, as that takes too long for every step. Rank 0's is
        used."""
        tokenizer = self._options.pop("tokenizer", None)
        if tokenizer is not None and self._checkpointer.rank == 0:
            given = _arguments.mapping(self._options.get("files"), "files")
            self._options["files"] = {**attachments.of_tokenizer(tokenizer), **given}

    def _arguments(self, step: int) -> dict[str, Any]:
        extra = {**self._extra, RANDOM_KEY: PerRank(generators.capture())}
        metrics = None if callable(self._metrics) else self._metrics
        named = {"name": f"step-{step}", "step": step, "extra": extra, "metrics": metrics}
        return self._state | self._options | named

    def _to_save(self, step: int) -> dict[str, Any]:
        if not callable(self._metrics):
            return self._arguments(step)
        # When a save is due depends on the clock and on notices. Training must not, so computing
        # the metrics must leave the random generators as they were.
        before = generators.capture()
        with self._checkpointer.preparing():
            metrics = self._metrics()
        generators.restore(before, step)
        return self._arguments(step) | {"metrics": metrics}
