"""One load, from the open checkpoint to the restored objects.

1. Plan: say where every tensor goes, in the caller's memory or in new memory. Change nothing.
2. If the checkpoint has optimizer state, learn which of it no rank wants.
3. Let C++ check everything on every rank, and then fill the tensors.
4. Finish: hand new tensors and plain values to their owners.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from tiepoint import _native
from tiepoint._core import arguments as _arguments, dtypes as _dtypes, frameworks, tree as _tree
from tiepoint._core.model import NamesOf, describe
from tiepoint._core.state import (
    STATE_PART,
    Buffers,
    Copies,
    Purpose,
    StateBuilder,
    without_garbage_collection,
)
from tiepoint._errors import LayoutError, UsageError, listing
from tiepoint._load import optimizer_entries
from tiepoint._load.load_model import Context, ModelLoad, ModelNames, plan_whole
from tiepoint._load.restore import Finish, Restorer
from tiepoint._load.source import Source, Wanted
from tiepoint._results import Deferred, Loaded, qualified, refuse_without_state


class OptimizerLoad(Protocol):
    """What an adapter's `plan_loads` gives for each optimizer. Nothing changes until `finish`."""

    # The stored names whose entries it takes, and the model's names that have none.
    claimed: list[str]
    missing: list[str]

    def finish(self) -> None: ...

    def drop(self, dropped: list[Any], kept: Any) -> None:
        """Takes out parameters that `kept` has replaced in the model."""


@dataclasses.dataclass(kw_only=True)
class Request:
    """The arguments of Checkpointer.load and Reader.load, which document them."""

    models: dict[str, tuple[Any, list[Any]]]
    main_part: str = ""
    extra: Mapping[Any, Any] | None
    takes_all_extra: bool
    strict: bool
    cast: bool
    rename: _arguments.Rename
    retie: bool
    device_map: Any
    offload_folder: _arguments.Target | None
    timeout: float | None
    only: Callable[[str], bool] | None = None
    dtype: str | None = None


def run(
    source: Source,
    request: Request,
    buffers: Buffers,
    load: Callable[[_native.Checkpoint, _native.State, bool], _native.Loaded],
    preparing: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext,
) -> Loaded:
    """`load` is the native call, and `preparing` guards the steps that lead up to one."""
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(source.close)
        with preparing(), without_garbage_collection():
            plan = _Plan(source, request, buffers, cleanup)
            plan.state.follow_queued()
        if any(key in source.values for key in _tree.OPTIMIZER_KEYS):
            found = load(source.checkpoint, plan.optimizer_claims, False)
            with preparing():
                plan.judge_unused_state(set(found.unused_state))
        found = load(source.checkpoint, plan.state.native, plan.leaves_names_to_native())
        source.is_filled = True
        with without_garbage_collection():
            return plan.finish(found)


def _whole_extra(
    source: Source, saved: list[_tree.Key], given: dict[Any, Any], restored: dict[Any, Any]
) -> dict[Any, Any]:
    """Adds the plain values that the load was not asked for, which may be many."""
    restorer = Restorer(source, Wanted(source, cast=False), 0)
    with without_garbage_collection():
        return given | {
            key: restored[key]
            if key in restored
            else restorer.plan(source.values[key], None, (key,))()
            for key in saved
            if key in restored or key in source.values.plain
        }


def _first_tensor(entry: _tree.Node) -> list[str]:
    """Whoever wants an optimizer's entry says so by naming this one of its tensors."""
    state = entry.get("state", entry.get(_tree.IDLE_STATE))
    found = map(_tree.tensor_names, state.values()) if isinstance(state, dict) else ()
    return next(filter(None, found), [])[:1]


class _Plan:
    def __init__(
        self,
        source: Source,
        request: Request,
        buffers: Buffers,
        cleanup: contextlib.ExitStack,
    ) -> None:
        self._source = source
        self._request = request
        self.state = StateBuilder(Purpose.LOAD, buffers, timeout=request.timeout)
        self.optimizer_claims = _native.State()
        wanted = Wanted(source, cast=request.cast)
        self._restorer = Restorer(source, wanted, source.rank)
        self._context = Context(
            source,
            self.state,
            wanted,
            self._restorer,
            request.rename,
            request.only,
            is_strict=request.strict and request.only is None,
            read_now=functools.partial(source.read_now, buffers=buffers, timeout=request.timeout),
        )
        self._refuse_stripped_state()
        self._finishes: dict[str, Finish] = {}
        self._models: list[ModelLoad] = []
        self._optimizers: list[tuple[ModelNames, OptimizerLoad]] = []
        self._missing_state: list[str] = []
        self._unexpected_state: list[str] = []
        if request.device_map is None and request.offload_folder is not None:
            raise UsageError("offload_folder needs a device_map that says what goes there")
        main_model = request.models.get(request.main_part, (None, []))[0]
        if request.device_map is not None and main_model is None:
            raise UsageError("device_map needs the model that it is to place")
        for part, (model, optimizers) in request.models.items():
            # Otherwise the part's names are missing, which strict= decides on.
            if model is None or request.main_part:
                source.require_part(part)
            if model is None:
                self._finishes[part] = plan_whole(self._context, part, request.dtype)
            elif isinstance(model, NamesOf):
                self._plan_optimizers(ModelNames(source, part, describe(model.model)), optimizers)
            else:
                self._plan_model(part, model, optimizers, cleanup)
        self._extra = self._plan_extra()
        self._refuse_missing()
        wanted.hand_to(self.state)
        if self._restorer.per_rank_keys:
            self.state.native.set_values(self._restorer.per_rank_keys)

    def _refuse_stripped_state(self) -> None:
        """Even plain values, whose absence is otherwise no error: a step count would begin anew."""
        request, info = self._request, self._source.info
        wants_state = request.extra or any(optimizers for _, optimizers in request.models.values())
        if wants_state and request.strict:
            refuse_without_state(info)

    def _plan_model(
        self, part: str, given: Any, optimizers: list[Any], cleanup: contextlib.ExitStack
    ) -> None:
        request, model, placement = self._request, describe(given), None
        if request.device_map is not None and part == request.main_part:
            if optimizers:
                raise UsageError("device_map places a model for inference; give no optimizer")
            placement = frameworks.named("accelerate").place_model(
                model, request.device_map, request.offload_folder
            )
            cleanup.callback(placement.discard)
        load = ModelLoad(self._context, part, model, retie=request.retie, placement=placement)
        self._models.append(load)
        self._finishes[part] = load.finish
        if optimizers:
            self._plan_optimizers(load, optimizers)

    def _plan_optimizers(self, model: ModelNames, optimizers: list[Any]) -> None:
        loads = frameworks.optimizer_adapter(optimizers[0], for_loading=True).plan_loads(
            optimizers, model, self._context
        )
        self._optimizers += [(model, load) for load in loads]
        self._missing_state += [
            _tree.label_of((_tree.OPTIMIZER_KEY, model.part, name))
            for load in loads
            for name in load.missing
        ]
        self._unexpected_state += [
            _tree.label_of((_tree.OPTIMIZER_RECORD_KEY, model.part, number))
            for number in optimizer_entries.whole_beyond(self._source, model.part, len(optimizers))
        ]
        entries = self._source.reserved(_tree.OPTIMIZER_KEY, model.part)
        claimed = [entries[name] for load in loads for name in load.claimed]
        for tensor in {tensor for entry in claimed for tensor in _first_tensor(entry)}:
            dtype, shape, *_ = self._source.tensors[STATE_PART][tensor]
            if dtype == _dtypes.PACKED_PAIRS:
                shape = _dtypes.in_single_elements(shape)
            stored_dtype = _dtypes.STORED_NAME.get(dtype, dtype)
            self.optimizer_claims.add_tensor(
                STATE_PART, tensor, stored_dtype, shape, [], Copies.EQUAL, False
            )

    def leaves_names_to_native(self) -> bool:
        """Whether C++ is to refuse the names that only one side has. With only=, those that are
        left out are not unexpected, and a model's hooks may yet find a use for some."""
        return self._context.is_strict and not any(model.hooks.unknown for model in self._models)

    def _refuse_missing(self) -> None:
        """Refuses what C++ cannot see to be missing."""
        if not self._request.strict:
            return
        sees_names = self.leaves_names_to_native()
        names = [n for m in self._models for n in (m.unclaimed if sees_names else m.missing)]
        # A missing tensor is the cause of its missing state, and C++ explains it better.
        if not any(model.missing for model in self._models):
            names += self._missing_state
        names += self._restorer.unfilled
        if names:
            raise LayoutError(
                f"the checkpoint {self._source.info.name!r} lacks {listing(names)}; pass "
                "strict=False to load the rest"
            )

    def judge_unused_state(self, unused: set[str]) -> None:
        for part in dict.fromkeys(model.part for model, _ in self._optimizers) if unused else ():
            for name, entry in self._source.reserved(_tree.OPTIMIZER_KEY, part).items():
                if unused.intersection(_first_tensor(entry)):
                    self._unexpected_state.append(_tree.label_of((_tree.OPTIMIZER_KEY, part, name)))
        is_model_complete = not any(model.missing for model in self._models)
        if self._unexpected_state and self._request.strict and is_model_complete:
            raise LayoutError(
                f"the checkpoint {self._source.info.name!r} holds "
                f"{listing(self._unexpected_state)}, which no rank's optimizer has a parameter "
                "for; pass strict=False to load the rest"
            )

    def _plan_extra(self) -> Finish:
        given = _arguments.extra(self._request.extra)
        source = self._source
        saved = [key for key in source.values if key not in _tree.RESERVED_KEYS]
        finishes = {
            key: self._restorer.plan(source.values[key], given.get(key), (key,))
            for key in saved
            if key in given or (self._request.takes_all_extra and key not in source.values.plain)
        }
        self._restorer.note_missing(given, source.values, ())

        def finish() -> Deferred:
            restored = {key: entry() for key, entry in finishes.items()}
            if isinstance(given, dict):
                for key in given.keys() & restored.keys():
                    given[key] = restored[key]
            return Deferred(functools.partial(_whole_extra, source, saved, {**given}, restored))

        return finish

    def _refuse_what_hooks_left(self, unexpected: list[str]) -> None:
        missing = [name for model in self._models for name in model.missing]
        if self._request.strict and (missing or unexpected):
            faults = [f"lacks {listing(missing)}"] if missing else []
            faults += [f"has {listing(unexpected)}, which nothing wants"] if unexpected else []
            raise LayoutError(
                f"the checkpoint {self._source.info.name!r} {' and '.join(faults)}. The model's "
                "hooks had to run to show that, so it is now partly loaded; pass strict=False to "
                "accept the rest"
            )

    def finish(self, found: _native.Loaded) -> Loaded:
        self.state.mark_written()
        self._restorer.resized = set(map(tuple, found.resized))
        unwanted = set(found.unexpected)
        for load in self._models:
            load.hooks.choose_among(unwanted)
        state_dicts = {part: finish() for part, finish in self._finishes.items()}
        taken = {name for load in self._models for name in load.hooks.taken}
        unexpected = [qualified(*name) for name in found.unexpected if name not in taken]
        unexpected += [name for load in self._models for name in load.hooks.misnamed]
        if self._request.only is not None:
            unexpected = []
        self._refuse_what_hooks_left(unexpected)
        for model, optimizer in self._optimizers:
            optimizer.finish()
            for dropped, kept in model.retied:
                optimizer.drop(dropped, kept)
        extra = self._extra()
        for model in self._models:
            model.report()
        missing = [name for model in self._models for name in model.missing]
        return Loaded(
            info=self._source.info,
            model=state_dicts.pop(self._request.main_part, {}),
            parts=state_dicts,
            extra=extra,
            missing=missing + self._missing_state + self._restorer.missing,
            unexpected=unexpected + self._unexpected_state,
        )
