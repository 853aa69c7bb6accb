"""Gathers what one rank gives to a save."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from tiepoint import _native
from tiepoint._core import (
    arguments as _arguments,
    frameworks,
    layout as _layout,
    module_notes,
    tree as _tree,
)
from tiepoint._core.model import Model, Published, describe, is_extra_state, joined, name_in_state
from tiepoint._core.state import (
    STATE_PART,
    Claim,
    Copies,
    NeedsFloat32,
    Purpose,
    StateBuilder,
    without_garbage_collection,
)
from tiepoint._errors import UsageError, listing, warn
from tiepoint._names.inventory import Inventory
from tiepoint._names.publisher import CONFIG_FILE, Names, Plan, Publisher, Wishes
from tiepoint._results import qualified
from tiepoint._save import attachments
from tiepoint._save.encode import Encoder, Scope
from tiepoint._save.overlap import LateCopy

Ties = Sequence[Sequence[str]]
_INT64_MAX = 2**63 - 1
# The buffers of PyTorch's and Paddle's normalization layers, which differ in normal use.
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked", "._mean", "._variance")


class Request(NamedTuple):
    """The arguments of Checkpointer.save, which documents them."""

    model: Any
    optimizer: Any
    parts: Mapping[str, Any] | None
    extra: Mapping[Any, Any] | None
    step: int | None = None
    metrics: Mapping[str, Any] | None = None
    ties: Ties | Mapping[str, Ties] | None = None
    rename: _arguments.Rename = None
    files: Mapping[str, bytes | str | os.PathLike[str]] | None = None
    aliases: Literal["auto", "copy"] = "auto"
    may_differ: _arguments.Patterns = ()
    overwrite: bool = False
    max_file_size: int | None = None
    names: Names = "published"
    config: Any = None
    dtype: Any = None
    tokenizer: Any = None
    replaces: Collection[str] | None = None

    def has_state(self) -> bool:
        given = _arguments.models(self.model, self.optimizer, self.parts).values()
        return bool(self.extra) or any(optimizers for _, optimizers in given)

    def inventory(self) -> Inventory:
        """The inventory of this rank's model."""
        model = describe({} if self.model is None else self.model)
        declared = _declared_ties(self.ties).get("", [])
        return Inventory.of(model, self.rename, declared, self.has_state())


class Part(NamedTuple):
    """One model with its optimizers, and what the call says of them."""

    name: str
    model: Any
    optimizers: list[Any]
    rename: _arguments.Rename
    ties: list[list[str]]
    patterns: _arguments.Patterns
    may_differ: Callable[[str], bool]  # by those patterns
    copy_aliases: bool
    publishes: bool
    is_alone: bool
    wishes: Wishes
    has_state: bool
    publisher: Publisher

    def choices(self) -> tuple[Any, ...] | None:
        """Equal for calls with the same arguments. None if an argument is a function or an
        iterator, which may give something else each time."""
        rename, patterns = self.rename, self.patterns
        if not (rename is None or type(rename) is dict):
            return None
        if type(patterns) not in (str, list, tuple, set, frozenset):
            return None
        listed = [patterns] if isinstance(patterns, str) else list(patterns)
        names = None if rename is None else dict(rename)
        flags = self.copy_aliases, self.publishes, self.is_alone, self.has_state
        return names, self.ties, listed, flags, self.wishes, self.publisher.inventory.version

    def plan_for(self, model: Model) -> Plan:
        if not self.wishes.need_inventory():
            return Plan()
        own = Inventory.of(model, self.rename, self.ties, self.has_state)
        if (levels := model.needs_float32()) is not None:
            levels = {
                new: levels[old] for old, new in _arguments.renamed(levels, self.rename).items()
            }
        return self.publisher.plan(self.wishes, own, model.library, levels)


class Added(NamedTuple):
    """What a Part gives beside its tensors."""

    optimizer_entries: _tree.Node
    files: dict[str, bytes]
    # False if the bytes of the tensors affected the description, or if it gave a warning.
    is_repeatable: bool


def check(arguments: Mapping[str, Any], world_size: int = 1) -> None:
    """Raises what one rank can tell of a save with these arguments. It copies nothing."""
    request = Request(None, None, None, None)._replace(**arguments)
    native_options(request)
    with without_garbage_collection():
        state = StateBuilder(Purpose.PREPARE, frameworks.Buffers())
        gather(state, request, 0, 1, Publisher(0, world_size))


def native_options(request: Request) -> _native.SaveOptions:
    options = _native.SaveOptions()
    options.overwrite = bool(request.overwrite)
    if request.replaces is not None:
        options.replaces = [
            _arguments.text(path, "a path in replaces") for path in request.replaces
        ]
    if request.step is not None:
        options.step = _arguments.integer(request.step, "step", -_INT64_MAX, _INT64_MAX)
    if (size := request.max_file_size) is not None:
        options.max_file_size = _arguments.integer(size, "max_file_size", 1, _INT64_MAX)
    options.metrics = {
        _arguments.text(name, "a metric's name"): _metric(name, value)
        for name, value in _arguments.mapping(request.metrics, "metrics").items()
    }
    return options


def _metric(name: str, value: Any) -> float:
    if frameworks.of_tensor(value):
        if not _layout.is_whole(value):
            raise UsageError(f"the metric {name!r} is sharded; give it as a number")
        value = value.detach() if hasattr(value, "detach") else value
    try:
        return float(value.__float__())
    except (AttributeError, TypeError, ValueError, RuntimeError, OverflowError):
        raise UsageError(f"the metric {name!r} must be one number, not {value!r}") from None


def add_part(state: StateBuilder, encoder: Encoder, part: Part, late: LateCopy | None) -> Added:
    described = describe({} if part.model is None else part.model)
    for optimizer in part.optimizers:
        if late is not None:
            late.add_optimizer(optimizer, described.holder())
        if state.purpose is Purpose.PREPARE:
            _add_missing_state(state, optimizer)
    save = _ModelSave(part.name, described, part.rename, part.ties)
    files = save.add_to(state, part)
    save.add_values(encoder)
    return Added(save.optimizer_entries(encoder, part.optimizers), files, save.is_repeatable)


def gather(
    state: StateBuilder,
    request: Request,
    rank: int,
    world_size: int,
    publisher: Publisher,
    late: LateCopy | None = None,
    add: Callable[[StateBuilder, Encoder, Part, LateCopy | None], Added] = add_part,
) -> None:
    may_differ = _arguments.matcher(request.may_differ, "may_differ")
    copy_aliases = _arguments.choice(request.aliases, "aliases", "auto", "copy") == "copy"
    wishes = Wishes.of(request.names, request.config, request.dtype)
    if wishes.function is not None and request.rename is not None:
        raise UsageError("give rename= or a function in names=, not both")
    if wishes.config is not None and CONFIG_FILE in _arguments.mapping(request.files, "files"):
        raise UsageError(f"give config= or a {CONFIG_FILE} in files=, not both")
    publishes = request.names != "memory" and request.rename is None
    declared = _declared_ties(request.ties)
    encoder = Encoder(state, rank, may_differ)
    values = encoder.entries(_arguments.extra(request.extra), ())
    files: dict[str, bytes] = {}
    given = _arguments.models(request.model, request.optimizer, request.parts)
    has_state = request.has_state()
    for part, (one_model, optimizers) in given.items():
        one = Part(
            part, one_model, optimizers, request.rename, declared.get(part, []),
            request.may_differ, may_differ, copy_aliases, publishes, world_size == 1,
            Wishes() if part else wishes, has_state, publisher,
        )  # fmt: skip
        added = add(state, encoder, one, late)
        files |= added.files
        if added.optimizer_entries:
            values.setdefault(_tree.OPTIMIZER_KEY, {})[part] = added.optimizer_entries
    for part, ties in declared.items():
        # With a function in `names=`, the plan for it already has the main model's ties.
        for tie in ties if part or wishes.function is None else ():
            state.native.add_tie(part, tie, Claim.DECLARED)
    if values := values | encoder.aside:
        state.native.set_values(values)
    files = wishes.applied_to(files)
    # One rank's tokenizer files are enough, and writing them out takes long.
    if request.tokenizer is not None and rank == 0:
        files |= attachments.of_tokenizer(request.tokenizer)
    for path, contents in (files | attachments.given(request.files)).items():
        state.native.add_file(path, contents)


def _add_missing_state(state: StateBuilder, optimizer: Any) -> None:
    label = "the optimizer's state"
    for framework in frameworks.in_use():
        for tensor in framework.missing_state(optimizer):
            state.add(
                STATE_PART, str(id(tensor)), framework.tensors.layout_of(tensor, label), label
            )


def _declared_ties(ties: Ties | Mapping[str, Ties] | None) -> dict[str, list[list[str]]]:
    by_part = ties if isinstance(ties, Mapping) else {"": ties or []}
    for groups in by_part.values():
        if not isinstance(groups, (list, tuple)) or not all(
            isinstance(group, (list, tuple)) and len(group) > 1 for group in groups
        ):
            raise UsageError(f"ties must be [[kept, alias, ...], ...], not {groups!r}")
    return {
        _arguments.text(part, "a part's name"): [
            [_arguments.text(name, "a name in ties") for name in group] for group in groups
        ]
        for part, groups in by_part.items()
    }


def _copies_of(model: Model, name: str) -> Copies:
    if is_extra_state(name) or (name in model.buffers and name.endswith(_STATISTICS)):
        return Copies.OWN
    is_declared = name in model.buffers or name in model.replicas
    is_declared = is_declared or _layout.declares_replicas(model.tensors[name])
    return Copies.MAY_DRIFT if is_declared else Copies.EQUAL


def _is_wrapped_replica(model: Model, name: str) -> bool:
    """Whether only a wrapper around the model declares its copies to be replicas."""
    if name not in model.replicas or name in model.buffers or is_extra_state(name):
        return False
    return not _layout.declares_replicas(model.tensors[name])


class _ModelSave:
    def __init__(
        self, part: str, model: Model, rename: _arguments.Rename, declared: list[list[str]]
    ) -> None:
        self._part = part
        self._model = model
        self._groups = [group for group in model.groups() if len(group) > 1]
        self._sources = set(model.class_ties.values()) - set(model.class_ties)
        own_names = [*model.tensors, *model.values]
        self._stored = _arguments.renamed(own_names, rename)
        self._is_renamed = rename is not None
        self._held = set(self._stored.values())
        # Each tied name's tie, in stored names, with a declared kept name first.
        local = [[self._stored[name] for name in group] for group in self._groups]
        self._tie_of = {name: tie for tie in joined([*declared, *local]) for name in tie}
        self._declared_names = {name for tie in declared for name in tie}
        # As in Added, once `add_to` has run.
        self.is_repeatable = False

    def add_to(self, state: StateBuilder, call: Part) -> dict[str, bytes]:
        """Adds the tensors and ties, and returns the files that go with them."""
        model, part, is_alone = self._model, self._part, call.is_alone
        apart = self._pairs_apart(is_alone)
        untied = not all(self._are_equal(*pair) for pair in apart)
        # from_pretrained rebuilds these from their sources, and no other alias.
        rebuilt = set() if untied else set(model.class_ties) - {target for target, _ in apart}
        state.native.add_part(part, model.file_stem)
        in_float32 = model.needs_float32()
        # Nothing says what becomes of a module's name when its tensors are renamed.
        modules = module_notes.encode(None if self._is_renamed else model.module_metadata())
        state.native.set_notes(part, model.metadata, in_float32 is not None, modules)
        labels = {name: repr(qualified(part, name)) for name in model.tensors}
        layouts = {name: _layout.layout_of(model.tensors[name], labels[name]) for name in labels}
        own = {name: layout for name, layout in layouts.items() if name not in model.folders}
        plan = call.plan_for(model)
        published = plan.published or (
            model.published(own, set(self._tie_of)) if call.publishes and own else Published()
        )
        copied = published.copied
        if copied is None:
            copied = {*model.copied, *(labels.keys() - rebuilt if model.is_pretrained() else ())}
        aliases = {name for group in self._groups for name in group[1:]}
        folders = set(model.folders.values()) - {STATE_PART}
        for folder in () if part else sorted(folders):
            state.native.add_part(folder, model.file_stem)
        if published.left and state.purpose is not Purpose.PREPARE:
            self._warn_unpublished(published.left)
        self.is_repeatable = not apart and not published.left
        for name, label in labels.items():
            stored = self._stored[name]
            cast = plan.casts.get(stored) if name in own else None
            is_unchecked = call.may_differ(name) or call.may_differ(stored)
            copies = Copies.UNCHECKED if is_unchecked else _copies_of(model, name)
            group = model.replica_group if _is_wrapped_replica(model, name) else 0
            state.add(
                *(model.place_of(part, name) if name in model.folders else (part, stored)),
                layouts[name],
                label,
                stored_dtype=cast,
                copies=copies,
                store_copy=call.copy_aliases or name in copied,
                assembly=published.assemblies.get(name),
                is_buffer=name in model.buffers,
                replica_group=group,
                needs_float32=(in_float32 or {}).get(name, NeedsFloat32.NO),
            )
            if cast and plan.keeps_originals and name not in aliases:
                place = STATE_PART, name_in_state(part, stored)
                state.add(*place, layouts[name], label, copies=copies, replica_group=group)
        self._add_ties(state, own, published)
        unintended = [pair for pair in apart if pair[0] not in model.untied_on_purpose]
        if unintended and state.purpose is not Purpose.PREPARE:
            self._warn_apart(unintended, untied)
        # A stage that holds neither side of a pair cannot know what the config should say.
        if not is_alone and any(
            target not in model.tensors and source not in model.tensors
            for target, source in model.class_ties.items()
        ):
            return {}
        return {
            qualified(part, path): contents
            for path, contents in model.attached_files(untied=untied).items()
            if not (part and path.split("/")[0] in folders)
        }

    def _add_ties(self, state: StateBuilder, own: Collection[str], published: Published) -> None:
        if published.ties is not None:
            held = (tie for name in own for tie in published.ties.get(name, ()))
            for names in dict.fromkeys(map(tuple, held)):
                state.native.add_tie(self._part, list(names), Claim.DECLARED)
            return
        for group in self._groups:
            claim = Claim.PREFERRED if self._sources.intersection(group) else Claim.NONE
            tie = [self._stored[name] for name in self._source_first(group) if name in own]
            if len(tie) > 1:
                state.native.add_tie(self._part, tie, claim)

    def add_values(self, encoder: Encoder) -> None:
        """What the model keeps that is no tensor."""
        scope = Scope(in_object=True, copies=Copies.OWN)
        for name, value in self._model.values.items():
            path = (_tree.MODULE_STATE_KEY, self._part, self._stored[name])
            encoder.put(path, encoder.encode(value, path, scope))

    def optimizer_entries(self, encoder: Encoder, optimizers: list[Any]) -> _tree.Node:
        if not optimizers:
            return {}
        adapter = frameworks.optimizer_adapter(optimizers[0], for_loading=False)
        model = self._model.holder()
        return adapter.encode(optimizers, model, self._part, self._optimizer_name, encoder)

    def _source_first(self, names: list[str]) -> list[str]:
        return sorted(names, key=lambda name: name not in self._sources)

    def _optimizer_name(self, names: list[str]) -> str:
        """A tie's state goes under its kept name, unless that is another parameter of this rank."""
        own = [self._stored.get(name, name) for name in self._source_first(names)]
        kept = self._tie_of.get(own[0], own)[0]
        if kept in self._declared_names and (kept in own or kept not in self._held):
            return kept
        return own[0]

    def _pairs_apart(self, is_alone: bool) -> list[tuple[str, str]]:
        """The pairs that the model's class ties, and that are not known to be one tensor."""
        tensors, pairs = self._model.tensors, []
        for target, source in self._model.class_ties.items():
            held = (target in tensors) + (source in tensors)
            tie = self._tie_of.get(self._stored.get(target, target), ())
            if held == 0 or (held == 1 and is_alone) or self._stored.get(source, source) in tie:
                continue
            views = [_layout.view_identity(tensors.get(name)) for name in (target, source)]
            if views[0] != views[1]:
                pairs.append((target, source))
        return pairs

    def _are_equal(self, *names: str) -> bool:
        """Whether every rank can see that the two are equal."""
        first, second = map(self._model.tensors.get, names)
        if first is None or second is None or not all(map(_layout.is_whole, (first, second))):
            return False
        same_kind = (first.dtype, first.device) == (second.dtype, second.device)
        return same_kind and not first.is_meta and bool(first.equal(second))

    def _warn_unpublished(self, left: Mapping[str, str]) -> None:
        warn(
            f"{listing([qualified(self._part, name) for name in left])} are stored as they are in "
            f"memory, not as save_pretrained would write them: {next(iter(left.values()))}. Other "
            'programs than transformers 5 may not read them. Pass names="memory" to accept that'
        )

    def _warn_apart(self, pairs: list[tuple[str, str]], untied: bool) -> None:
        names = [qualified(self._part, name) for name in pairs[0]]
        message = f"the model's config ties {listing(names)}, but they are not one parameter"
        message += ", so both are saved"
        if untied and self._model.is_pretrained():
            message += " and the saved config turns tying off"
        if all(name in self._model.tensors for name in pairs[0]):
            warn(f"{message}; call tie_weights() after moving or sharding the model")
        else:
            warn(f"{message}; tie_weights() cannot reach across ranks, so declare them in ties=")
