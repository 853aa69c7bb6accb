"""Plans the load of one model: which stored tensor goes where, and what becomes of its ties."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, Protocol

from tiepoint._core import (
    arguments as _arguments,
    dtypes as _dtypes,
    frameworks,
    layout as _layout,
    module_notes,
    tree as _tree,
)
from tiepoint._core.assembly import Assembly
from tiepoint._core.model import Handover, Model, Offer, is_extra_state, joined
from tiepoint._core.state import STATE_PART, Claim, StateBuilder
from tiepoint._errors import LayoutError, NotFoundError, listing, warn
from tiepoint._load import casting
from tiepoint._load.restore import Finish, Restorer
from tiepoint._load.source import Source, Stored, Wanted
from tiepoint._load.through_hooks import ThroughHooks, Unknown
from tiepoint._results import qualified
from tiepoint._shard import Shape


class Placement(Protocol):
    """Where a device_map puts a model's tensors. Nothing changes until `finish`."""

    def is_on_disk(self, name: str) -> bool: ...

    def device_of(self, name: str) -> Any: ...

    def offloaded(self, name: str, stored_dtype: str, label: str) -> _layout.Layout:
        """The destination for a tensor that goes to disk."""

    def finish(self) -> None: ...

    def discard(self) -> None:
        """Removes what `finish` has not taken."""


@dataclasses.dataclass
class Context:
    """What the models of one load share."""

    source: Source
    state: StateBuilder
    wanted: Wanted
    restorer: Restorer
    rename: _arguments.Rename
    only: Callable[[str], bool] | None
    is_strict: bool
    # Source.read_now, with the load's buffers and timeout.
    read_now: Callable[..., None]


def _gathered(source: Source, part: str, places: dict[str, tuple[str, str]]) -> dict[str, Stored]:
    """A part's tensors, and under the names of `places` those that are stored elsewhere."""
    own = source.tensors[part]
    return own | {
        name: source.tensors[other][there]._replace(
            kept_name=own[name].kept_name if name in own else name
        )
        for name, (other, there) in places.items()
    }


def _pass_over_cast(context: Context, part: str, name: str) -> None:
    """Where an original is read, its cast in the model's files must not count as unexpected."""
    if cast := context.source.tensors[part].get(name):
        context.wanted.add(part, name, _layout.Layout(cast.dtype, cast.shape, []), repr(name))


def _takes_as_it_is(tensor: Any, info: Stored) -> bool:
    """Whether the stored tensor is to be read into `tensor`, and not into a new one. A sharded
    tensor must stay the destination, so a cast is left to `cast=`."""
    return _layout.has_shape(tensor, info.shape) and (
        not _layout.is_whole(tensor) or _layout.layout_of(tensor, "").dtype == info.dtype
    )


def plan_whole(context: Context, part: str, dtype: str | None) -> Finish:
    """Plans to read a model into new, whole tensors. Tied names get one object."""
    source = context.source
    places = source.kept_in_state(part)
    stored = _gathered(source, part, places)
    values = source.reserved(_tree.MODULE_STATE_KEY, part)
    names = _arguments.renamed([*stored, *values], context.rename)
    if context.only is not None:
        names = {old: new for old, new in names.items() if context.only(new)}
        if not names:
            raise NotFoundError(f"only= matches none of the names {listing(list(stored))}")
    dtypes = casting.dtypes_for(source, part, dtype) if dtype else {}
    tensors: dict[str, Any] = {}
    result: dict[str, Any] = {}
    finishes = {}
    for name, new_name in names.items():
        if name not in stored:
            path = (_tree.MODULE_STATE_KEY, part, name)
            node, _ = source.own(values[name], path)
            finishes[new_name] = context.restorer.plan(node, None, path)
            continue
        info, label = stored[name], repr(qualified(part, name))
        if info.kept_name not in tensors:
            usual = dtype if dtype and _dtypes.is_plain_float(info.dtype) else info.dtype
            new_dtype = dtypes.get(name, usual)
            tensor = _layout.allocate(new_dtype, info.shape, label, frameworks.for_new_tensors())
            layout = _layout.layout_of(tensor, label)
            context.wanted.add(*places.get(name, (part, name)), layout, label, cast=True)
            if name in places:
                _pass_over_cast(context, part, name)
            tensors[info.kept_name] = tensor
        result[new_name] = tensors[info.kept_name]
    notes = source.checkpoint.module_notes(part) if context.rename is None else {}
    return lambda: module_notes.attached(
        result | {name: finish() for name, finish in finishes.items()}, notes
    )


class ModelNames:
    """A model as the load of its optimizers sees it.

    Attributes:
        missing: The model's names that the checkpoint lacks.
        retied: After the load, the parameters that were dropped, with the one that replaced them.
        hooks: What goes through the model's own loading code.
    """

    def __init__(self, source: Source, part: str, model: Model) -> None:
        self.part = part
        self.model = model
        self.missing: list[str] = []
        self.retied: list[tuple[list[Any], Any]] = []
        self.hooks = ThroughHooks(part)
        self._stored_values = source.reserved(_tree.MODULE_STATE_KEY, part)
        model.fit_to(part, source.tensors, self._stored_values)

    def stored_names(self, names: list[str]) -> list[str]:
        """Every name that the checkpoint has for this tensor, its own ones first."""
        return names

    def shape_after_load(self, name: str, parameter: Any) -> Shape:
        """Where hooks are offered another shape, they will most likely give it to the parameter."""
        offer = self.hooks.offers.get(name)
        is_own = offer is not None and self.model.tensors[name] is parameter
        return offer.shape if offer and is_own else tuple(parameter.shape)

    def device_for(self, meta_tensor: Any) -> Any:
        return self.model.device_for(meta_tensor) or self._sharded_device

    @functools.cached_property
    def _sharded_device(self) -> Any:
        """Where the model's DTensors are. Its other tensors belong there too."""
        for tensor in self.model.tensors.values():
            framework = frameworks.of_tensor(tensor)
            if framework is not None and (device := framework.sharded_device(tensor)) is not None:
                return device
        return None


class ModelLoad(ModelNames):
    """Changes the model only in `finish`.

    Attributes:
        unclaimed: Those of `missing` that C++ does not see, and so cannot refuse.
    """

    def __init__(
        self, context: Context, part: str, model: Model, *, retie: bool, placement: Placement | None
    ) -> None:
        source = context.source
        super().__init__(source, part, model)
        self.unclaimed: list[str] = []
        self._context = context
        self._placement = placement
        # The part and the name of each stored tensor of the model that is in another part.
        self._places = source.kept_in_state(part)
        self._in_own_files = source.tensors[part]
        for folder in () if part else set(model.folders.values()) - {STATE_PART}:
            self._places |= {f"{folder}/{n}": (folder, n) for n in source.tensors[folder]}
        self._stored = _gathered(source, part, self._places)
        # The model's tensors that are made of several stored ones, with those ones' stored names.
        self._assembled: dict[str, tuple[Assembly, dict[str, str]]] = {}
        self._ignored: list[str] = []
        # The stored names that nothing in the model has, by what they are renamed to.
        self._unknown: dict[str, str] = {}
        self._unknown_values: dict[str, str] = {}
        self._stored_name = self._match_names()
        self._prefer_casts()
        self._recorded: dict[str, list[str]] = {}
        for name, info in self._stored.items():
            self._recorded.setdefault(info.kept_name, []).append(name)
        # Meta tensors, each with the memory that it is to get.
        self._materialised: list[tuple[Any, Any]] = []
        self._replaced: dict[str, Finish] = {}
        self._follow_stored_kinds()
        self._left_on_meta: list[str] = []
        self._to_retie: list[list[str]] = []
        self._split: list[list[str]] = []
        if placement is None:
            model.check_loadable()
        if context.only is not None and not any(map(context.only, [*model.tensors, *model.values])):
            raise NotFoundError(f"only= matches none of the names {listing(list(model.tensors))}")
        context.state.native.add_part(part, "")

        groups = model.groups()
        self._on_meta = {names[0] for names in groups if _layout.is_meta(model.tensors[names[0]])}
        self._to_retie = self._meta_twins(groups)
        if self._to_retie:
            groups = joined([*self._to_retie, *groups])
        self._split = self._split_ties(groups) if model.keeps_ties else []
        if retie:
            self._to_retie, self._split = joined([*self._split, *self._to_retie]), []
        for names in self._to_retie:
            model.check_retie(names)
        if self._to_retie:
            groups = joined([*self._to_retie, *groups])
        self._is_hooked: Callable[[str], bool] = lambda _: False
        if placement is None and model.has_load_hooks():
            self._ask_hooks(groups)
        # The names that the load leaves as they are.
        self._left: set[str] = set()
        for names in groups:
            if context.only is None or any(map(context.only, names)):
                self._plan_tensor(names)
            else:
                self._left.update(names)
        for name, value in model.values.items():
            if context.only is None or context.only(name):
                self._plan_value(name, value)
            else:
                self._left.add(name)
        for name in self._ignored:
            info = self._stored[name]
            self._want(name, _layout.Layout(info.dtype, info.shape, []), repr(name))

    def _want(self, stored_name: str, layout: _layout.Layout, label: str) -> None:
        self._context.wanted.add(*self._place_of(stored_name), layout, label)
        if stored_name in self._places:
            _pass_over_cast(self._context, self.part, stored_name)

    def _place_of(self, stored_name: str) -> tuple[str, str]:
        return self._places.get(stored_name, (self.part, stored_name))

    def _match_names(self) -> dict[str, str]:
        """The stored name for each of the model's names that has one."""
        new_names = _arguments.renamed([*self._stored, *self._stored_values], self._context.rename)
        offered = {new: stored for stored, new in new_names.items()}
        names = [*self.model.tensors, *self.model.values]
        matches = {name: offered.pop(name) for name in names if name in offered}
        for name in names if offered else ():
            for other in self.model.other_names(name):
                if name not in matches and other in offered:
                    matches[name] = offered.pop(other)
        left = {new: self._stored[old].shape for new, old in offered.items() if old in self._stored}
        if left and any(matches.keys().isdisjoint(group) for group in self.model.groups()):
            for name, source in self.model.converted(left).items():
                if name in matches:
                    continue
                if isinstance(source, str):
                    matches[name] = offered[source]
                else:
                    self._assembled[name] = source, offered
        self._ignored = [offered[name] for name in left if self.model.ignores(name)]
        self._ignored = sorted(set(self._ignored) - set(matches.values()))
        used = {*matches.values(), *self._ignored} if left else set()
        used |= {offered[n] for made, _ in self._assembled.values() for n in made.sources()}
        self._unknown = {new: offered[new] for new in left if offered[new] not in used}
        self._unknown_values = {new: old for new, old in offered.items() if new not in left}
        return matches

    def _prefer_casts(self) -> None:
        """A tensor in the dtype of the model's files has no use for the original of their cast."""
        for name, stored_name in self._stored_name.items() if self._places else ():
            cast = self._in_own_files.get(stored_name) if stored_name in self._places else None
            tensor = self.model.tensors.get(name)
            if cast and tensor is not None and _layout.layout_of(tensor, name).dtype == cast.dtype:
                del self._places[stored_name]
                self._stored[stored_name] = cast

    def _follow_stored_kinds(self) -> None:
        """A module's extra state may be a tensor at one time, and None or a dict at another."""
        model, only = self.model, self._context.only or bool
        names = [*model.values, *(model.tensors if self._stored_values else ())]
        for name in filter(only, filter(is_extra_state, names)):
            stored_name = self._stored_name.get(name, "")
            info, is_value = self._stored.get(stored_name), stored_name in self._stored_values
            if is_value and info is None and name in model.tensors:
                model.values[name] = model.tensors.pop(name)
            elif not is_value and info is not None and name in model.values:
                del model.values[name]
                adapter = frameworks.for_new_tensors()
                model.tensors[name] = _layout.allocate(info.dtype, info.shape, name, adapter)
                self._replaced[name] = functools.partial(model.tensors.get, name)

    def _ask_hooks(self, groups: list[list[str]]) -> None:
        """Learns which names the model's own code is to load, and which it does without."""
        model, only = self.model, self._context.only
        found = self._stored_name.keys() | self._assembled.keys()
        absent = [name for names in groups if found.isdisjoint(names) for name in names]
        absent += [name for name in model.values if name not in found]
        self._is_hooked = model.choose_for_hooks({*absent, *self._unknown, *self._unknown_values})
        for name, stored_name in self._unknown.items():
            if self._is_hooked(name) and (only is None or only(name)):
                kept = self._stored[stored_name].kept_name
                kept_place = (self.part, kept) if kept in self._in_own_files else self._places[kept]
                self.hooks.unknown[name] = Unknown(
                    stored_name, kept_place, self._offer(stored_name)
                )
        for name, stored_name in self._unknown_values.items():
            if self._is_hooked(name) and (only is None or only(name)):
                path = (_tree.MODULE_STATE_KEY, self.part, stored_name)
                node, _ = self._context.source.own(self._stored_values[stored_name], path)
                self.hooks.values[name] = self._context.restorer.plan_object_state(node, None, path)

    def _offer(self, stored_name: str) -> Offer:
        info = self._stored[stored_name]
        read = functools.partial(self._context.read_now, self._place_of(stored_name))
        return Offer(info.dtype, info.shape, read)

    def stored_names(self, names: list[str]) -> list[str]:
        # A composite is stored as its inner tensors, and a hook may store a parameter as others.
        if names[0] not in self.model.tensors:
            return names
        own = [self._stored_name[n] for n in names if self._stored_name.get(n) in self._stored]
        return own + [tied for name in own for tied in self._recorded[self._stored[name].kept_name]]

    def _meta_twins(self, groups: list[list[str]]) -> list[list[str]]:
        """Ties that init_empty_weights() broke by wrapping a tensor anew for each name."""
        twins: dict[Hashable, list[list[str]]] = {}
        for names in groups:
            if names[0] in self._on_meta:
                value = self.model.tensors[names[0]]
                twins.setdefault(_layout.view_identity(value), []).append(names)
        return [[n for names in same for n in names] for same in twins.values() if len(same) > 1]

    def _split_ties(self, groups: list[list[str]]) -> list[list[str]]:
        """What the checkpoint or the model's class calls tied, and the model holds apart."""
        tensors = self.model.tensors
        ties = [
            [source, target]
            for target, source in self.model.class_ties.items()
            if source in tensors
            and target in tensors
            and target not in self.model.untied_on_purpose
        ]
        by_kept_name: dict[str, list[str]] = {}
        has_ties = len(self._recorded) < len(self._stored)
        for name, stored_name in self._stored_name.items() if has_ties else ():
            if name in tensors and stored_name in self._stored:
                kept_name = self._stored[stored_name].kept_name
                names = by_kept_name.setdefault(kept_name, [])
                names.insert(0 if stored_name == kept_name else len(names), name)
        ties += [names for names in by_kept_name.values() if len(names) > 1]
        own_ties = [group for group in groups if len(group) > 1]
        first_names = {name: group[0] for group in own_ties for name in group}
        return [
            names
            for names in joined([*ties, *own_ties])
            if len({first_names.get(name, name) for name in names}) > 1 and self.stored_names(names)
        ]

    def _plan_tensor(self, names: list[str]) -> None:
        """`names` are one tensor in the model, or will be after the load."""
        part = self.part
        stored_names = {
            name: stored
            for name in names
            if (stored := self._stored_name.get(name)) in self._stored
        }
        if not stored_names:
            if assembled := [name for name in names if name in self._assembled]:
                self._plan_assembled(names, assembled[0])
            elif any(map(self._is_hooked, names)):
                self._plan_left_to_hooks(names)
            else:
                self._plan_missing(names)
            return
        first = next(iter(stored_names.values()))
        if len(tie := [name for name in stored_names.values() if name in self._in_own_files]) > 1:
            self._context.state.native.add_tie(part, tie, Claim.NONE)
        if any(map(self._is_hooked, names)):
            for name in names:
                self._plan_for_hooks(name, stored_names.get(name, first))
            return
        is_filled = False
        for name in names:
            label = repr(qualified(part, name))
            stored_name = stored_names.get(name, first)
            if self._placement is not None and self._placement.is_on_disk(name):
                layout = self._placement.offloaded(name, self._stored[stored_name].dtype, label)
            elif is_filled:
                layout = _layout.layout_of(self.model.tensors[name], label)._replace(pieces=[])
            else:
                layout = _layout.layout_of(self._destination(names, name, stored_name), label)
                is_filled = True
            self._want(stored_name, layout, label)

    def _plan_for_hooks(self, name: str, stored_name: str) -> None:
        """The tensor is read when a hook or the module asks. Until then it is only checked."""
        info, value = self._stored[stored_name], self.model.tensors[name]
        label = repr(qualified(self.part, name))
        layout = _layout.Layout(info.dtype, info.shape, [])
        # A change of precision needs cast=True here too. Integers may be a hook's to decode.
        is_float = _dtypes.is_plain_float(info.dtype)
        if is_float and _layout.has_shape(value, info.shape) and not is_extra_state(name):
            layout = _layout.layout_of(value, label)._replace(pieces=[])
        self._want(stored_name, layout, label)
        self.hooks.offers[name] = self._offer(stored_name)

    def _plan_left_to_hooks(self, names: list[str]) -> None:
        """The checkpoint lacks the tensor, but a hook may make it or do without it."""
        self._left.update(names)
        # C++ tells of the names that no rank wants only in a part of which some are asked for.
        if self.hooks.unknown and names[0] not in self._stored:
            self._want(names[0], _layout.Layout("uint8", (), []), repr(names[0]))

    def _plan_assembled(self, names: list[str], name: str) -> None:
        (assembly, stored_names), label = self._assembled[name], repr(qualified(self.part, name))
        if self._placement is not None and self._placement.is_on_disk(name):
            raise LayoutError(
                f"{label} is made of several stored tensors, and so cannot go straight to disk; "
                "load the model once, and save it again"
            )
        first = stored_names[assembly.blocks[0].source]
        layout = _layout.layout_of(self._destination(names, name, first), label)
        if layout.shape != assembly.shape:
            raise LayoutError(
                f"{label} has the shape {list(layout.shape)}, but {listing(assembly.sources())} "
                f"make {list(assembly.shape)}"
            )
        native = assembly.native(stored_names.__getitem__)
        self._context.wanted.add_assembled(self.part, first, layout, label, native)

    def _destination(self, names: list[str], name: str, stored_name: str) -> Any:
        value = self.model.tensors[names[0]]
        if not self._on_meta and not is_extra_state(name):
            return value
        info = self._stored[stored_name]
        framework = frameworks.of_tensor(value)
        if framework is None:
            return value
        if is_extra_state(name) and not _takes_as_it_is(value, info):
            tensor = _layout.allocate(info.dtype, info.shape, name, framework.tensors)
            self._replaced[name] = lambda: tensor
            return tensor
        if not framework.is_meta(value):
            return value
        device = self._placement.device_of(name) if self._placement else self.device_for(value)
        tensor = framework.allocate_like(value, device=device)
        # In a bare state_dict, the names of one tensor may hold different objects.
        placeholders = {id(t): t for t in map(self.model.tensors.get, names)}.values()
        self._materialised += [(t, tensor) for t in placeholders if _layout.is_meta(t)]
        return tensor

    def _plan_missing(self, names: list[str]) -> None:
        self._left.update(names)
        for name in names:
            self.missing.append(qualified(self.part, name))
            if _layout.is_meta(self.model.tensors[name]):
                self._left_on_meta.append(self.missing[-1])
            if name in self._stored:
                # The stored tensor of this name was renamed away. C++ would load it if asked.
                self.unclaimed.append(self.missing[-1])
                continue
            label = repr(self.missing[-1])
            layout = _layout.layout_of(self.model.tensors[name], label)
            self._context.wanted.add(self.part, name, layout._replace(pieces=[]), label)

    def _plan_value(self, name: str, value: Any) -> None:
        stored_name = self._stored_name.get(name)
        source, label = self._context.source, qualified(self.part, name)
        if stored_name in self._stored_values:
            path = (_tree.MODULE_STATE_KEY, self.part, stored_name)
            node, is_own = source.own(self._stored_values[stored_name], path)
            if is_own and not source.is_of_other_ranks(node):
                self._replaced[name] = self._context.restorer.plan_object_state(node, value, path)
                return
            if self._context.is_strict:
                raise source.other_layout(repr(label), "pass strict=False to load the rest")
        self._left.add(name)
        if not self._is_hooked(name):
            self.missing.append(label)
            self.unclaimed.append(label)

    def finish(self) -> Any:
        """Returns the model's state_dict, or its new tree."""
        model = self.model
        for placeholder, tensor in self._materialised:
            _layout.framework_of(placeholder).install(placeholder, tensor)
        for name, finish in self._replaced.items():
            model.replace(name, finish())
        for names in self._to_retie:
            kept = model.tensors[names[0]]
            dropped = [model.tensors[name] for name in names if model.tensors[name] is not kept]
            self.retied.append((dropped, kept))
            model.retie(names)
        device_for = self.device_for if self._placement is None else None
        rest = Handover({}, {}, self._left, self._metadata, self._context.is_strict, device_for)
        only = self._context.only or bool
        missing = self.hooks.hand_over(model, rest)
        self.missing += [name for name in missing if only(name.removeprefix(f"{self.part}/"))]
        model.finish_load()
        if self._placement is not None:
            self._placement.finish()
        return model.loaded()

    def _metadata(self) -> dict[str, Any] | None:
        stored = module_notes.decode(self._context.source.checkpoint.module_notes(self.part))
        return stored and module_notes.renamed(stored, self._stored_name)

    def report(self) -> None:
        """Warns of what the load has left undone. Called last, since a warning can be an error."""
        on_meta = [qualified(self.part, name) for name in self.model.meta_buffers()]
        if on_meta := list(dict.fromkeys(on_meta + self._left_on_meta)):
            self.missing = list(dict.fromkeys(self.missing + on_meta))
            warn(
                f"the checkpoint does not hold {listing(on_meta)}, which stay on the meta device; "
                "give them values before running the model"
            )
        if message := self.model.left_unloaded():
            warn(message)
        if self._split:
            names = [qualified(self.part, name) for name in self._split[0]]
            more = f", and {len(self._split) - 1} more groups," if len(self._split) > 1 else ""
            warn(
                f"{listing(names)}{more} are tied in the checkpoint or the config, but are "
                "separate tensors here; pass retie=True, or call tie_weights() before loading"
            )
