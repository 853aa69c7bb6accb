"""Reads the folder that folder.py saves."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from tiepoint import Checkpointer, Info, Loaded, NotFoundError, Reader
from tiepoint._adapters.lightning import folder, models, optimizers, rest as _rest
from tiepoint._core.model import NamesOf, without_wrappers
from tiepoint._results import refuse_without_state, why_state_is_gone
from tiepoint.integration import CheckpointPath, Options


class _ReaderInJob(Reader):
    """It also reads the snapshot that the job has been offered in memory."""

    def __init__(self, checkpointer: Checkpointer, options: Options) -> None:
        super().__init__(checkpointer.target, **options.for_reader)
        self._checkpointer = checkpointer

    def checkpoint(self, name: str | Info) -> Any:
        return self._checkpointer.checkpoint(name)


class Opened:
    """One checkpoint.

    With a `strategy`, each rank gets back what was its own. All of them then make the same calls,
    unless a call is `alone`. `joined` is as for folder.save. `snapshot` is what `path` stands for,
    if that is still in the keepers' memory.
    """

    def __init__(
        self,
        path: Any,
        options: Options | None = None,
        strategy: Any = None,
        joined: Mapping[str, Checkpointer] | None = None,
        snapshot: Info | None = None,
    ) -> None:
        self._place, self._options = CheckpointPath.to_load(path), options or Options({})
        self._strategy, self._joined = strategy, joined or {}
        # Only for a snapshot.
        self._job = self._joined[self._place.run] if snapshot else None
        if self._job and snapshot:
            self._reader: Reader = _ReaderInJob(self._job, self._options)
            self._info = self._job.load(snapshot, extra={}).info
        else:
            self._reader = Reader(self._place.run, **self._options.for_reader)
            # That very commit, though a later one may take its name between two reads.
            self._info = self._reader.load(self._place.name, extra={}).info
        self._world_size = 1 if strategy is None else strategy.world_size
        self._outlines: dict[str, Any] = {}

    def confirm(self) -> None:
        """Collective. If any rank has lost the snapshot in a read of its own, all fail here."""
        if self._job:
            self._job.load(self._info, extra={})

    def require_state(self) -> None:
        refuse_without_state(self._info)

    def has_model(self) -> bool:
        return any(not part for part, *_ in self._reader.checkpoint(self._info).tensors())

    def differing_names(self) -> set[str]:
        """Those of the main model for which each rank gets a value of its own."""
        if not 1 < self._world_size == self._info.world_size:
            return set()
        rows = self._reader.checkpoint(self._info).tensors()
        return {name for part, name, *_, differs in rows if differs and not part}

    def is_trusted(self) -> bool:
        return not folder.trusted.isdisjoint((self._info.id, self._place.run))

    def pickle(self) -> bytes:
        try:
            with self._reading():
                return self._reader.read_file(self._info, _rest.FILE)
        except NotFoundError as error:
            raise NotFoundError(f"{error}; is it a checkpoint that Lightning saved?") from None

    def rest(
        self, modules: Mapping[str, Any], map_location: Any, weights_only: bool | None
    ) -> dict[str, Any]:
        """It comes first. `modules` are those that are to be loaded, as for folder.save."""

        def fill(wanted: dict[str, Any]) -> dict[str, Any] | None:
            if why_state_is_gone(self._info):
                return None
            self._read(extra={_rest.TENSORS: wanted})
            return wanted

        if weights_only is False and not self.is_trusted():
            folder.trusted.add(self._place.run)
        tensors = folder.tensors_of(modules)
        rest = _rest.unpack(self.pickle(), tensors, fill, map_location, weights_only)
        self._outlines = rest.pop(folder.OUTLINES, {})
        return rest

    def outline(self, key: str) -> Any:
        """None in a checkpoint of release 2."""
        return self._outlines.get(key)

    def load_module(self, module: torch.nn.Module, part: str = "", *, strict: bool) -> None:
        self._load(module, [], part, strict=strict, cast=True)

    def whole_state_dict(self, key: str, part: str) -> dict[str, Any]:
        """What was saved, as the first rank had it. A rank may call it alone."""
        stored = self._read(part=part).model
        return models.restored(stored, self.outline(key), {})

    def state_dict(self, key: str, module: torch.nn.Module) -> dict[str, Any]:
        """The main model, in new tensors. They are sharded as the module's of the same name."""
        own = module.state_dict()
        if not (stored := models.templates(module, own)):
            return models.restored(self._load(None, [], "").model, self.outline(key), own)
        found = self._load(stored, [], "", strict=False, cast=True)
        others = {*map(without_wrappers, own), *found.unexpected} - stored.keys()
        for name in found.missing:
            stored.pop(name, None)
        if others:
            with self._reading(), contextlib.suppress(NotFoundError):
                stored |= self._reader.load(self._info, only=others).model
        return models.restored(stored, self.outline(key), own)

    def load_optimizers(self, module: Any, given: Sequence[Any], part: str = "") -> None:
        self._load(NamesOf(module), list(given), part, cast=True)

    def optimizer_states(
        self,
        outlines: Sequence[optimizers.Outline],
        module: torch.nn.Module | None = None,
        present: Sequence[Any] = (),
        part: str = "",
        *,
        alone: bool = False,
    ) -> list[Any]:
        """The state_dicts of all optimizers of a model. `module` and the `present` optimizers
        show how the parameters are sharded."""
        self.require_state()
        parameters = () if module is None else module.named_parameters()
        named = {without_wrappers(name): p for name, p in parameters if _rest.is_sharded(p)}
        stand_ins = [
            optimizers.StandIn(outline, present[number] if number < len(present) else None, named)
            for number, outline in enumerate(outlines)
        ]
        self._load(NamesOf(named), stand_ins, part, alone=alone, strict=False, cast=True)
        return [stand_in.received for stand_in in stand_ins]

    def _load(
        self, model: Any, given: list[Any], part: str, *, alone: bool = False, **options: Any
    ) -> Loaded:
        # On another number of ranks, each gets the model of the first.
        if (
            alone
            or self._world_size == 1
            or not (given or self._world_size == self._info.world_size)
        ):
            return self._read(model, optimizer=given or None, part=part, **options)
        if part:
            options["parts"] = {part: (model, given)}
        else:
            options |= {"model": model, "optimizer": given or None}
        with folder.joined_to(self._place.run, self._strategy, self._options, self._joined) as run:
            return run.load(self._info, **options)

    def _read(self, model: Any = None, **options: Any) -> Loaded:
        with self._reading():
            return self._reader.load(self._info, model, **options)

    def _reading(self) -> contextlib.AbstractContextManager[None]:
        """Around a read of this rank's own, whose failure then ends the others' next load."""
        return self._job.preparing() if self._job else contextlib.nullcontext()
