"""An open checkpoint as Python sees it, and the tensors that a load wants from it."""

from __future__ import annotations

import collections
import functools
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from tiepoint import _native
from tiepoint._core import dtypes as _dtypes, tree as _tree
from tiepoint._core.layout import Layout, layout_of
from tiepoint._core.model import name_in_state
from tiepoint._core.state import STATE_PART, Buffers, Purpose, StateBuilder
from tiepoint._errors import LayoutError, NotFoundError
from tiepoint._results import Info, info_from, qualified
from tiepoint._shard import Shape

Opener = Callable[[Info], _native.Checkpoint]


class Stored(NamedTuple):
    dtype: str
    shape: Shape
    kept_name: str
    checksum: int
    # Whether other ranks' copies are stored for it.
    differs: bool


class SavedValues(Mapping[_tree.Key, _tree.Node]):
    """The top of the plain tree. An entry is decoded when it is first looked up."""

    def __init__(self, native: _native.Values) -> None:
        self._native = native
        rows = native.keys()
        self._positions = {key: position for position, (key, _) in enumerate(rows)}
        self._decoded: dict[_tree.Key, _tree.Node] = {}
        # The keys for which _tree.is_plain holds.
        self.plain = {key for key, is_plain in rows if is_plain}

    def __getitem__(self, key: _tree.Key) -> _tree.Node:
        if key not in self._decoded:
            self._decoded[key] = self._native.decode(self._positions[key])
        return self._decoded[key]

    def __contains__(self, key: object) -> bool:
        return key in self._positions

    def __iter__(self) -> Iterator[_tree.Key]:
        return iter(self._positions)

    def __len__(self) -> int:
        return len(self._positions)


class Source:
    """A checkpoint, and which of how many ranks has opened it."""

    def __init__(
        self, checkpoint: _native.Checkpoint, open_again: Opener, rank: int = 0, world_size: int = 1
    ) -> None:
        self.checkpoint = checkpoint
        self.info = info_from(checkpoint.info())
        self.rank, self.world_size = rank, world_size
        self.has_same_ranks = world_size == self.info.world_size
        # Whether a load has done all that the ranks do together.
        self.is_filled = False
        self.values = SavedValues(checkpoint.values())
        # Opens the checkpoint again, for objects that outlive the load.
        self.reopen: Callable[[], Source] = functools.partial(_reopen, open_again, self.info)

    def close(self) -> None:
        """An open checkpoint holds off pruning, which must not last as long as a traceback."""
        del self.checkpoint

    @functools.cached_property
    def tensors(self) -> dict[str, dict[str, Stored]]:
        """By part, then name."""
        tensors: dict[str, dict[str, Stored]] = collections.defaultdict(dict)
        for part, name, stored_dtype, shape, kept, checksum, differs in self.checkpoint.tensors():
            dtype = _dtypes.FROM_STORED_NAME.get(stored_dtype, stored_dtype)
            in_python = _dtypes.in_pairs(shape) if dtype == _dtypes.PACKED_PAIRS else shape
            tensors[part][name] = Stored(dtype, in_python, kept, checksum, differs)
        return tensors

    def require_part(self, part: str) -> None:
        if part and part not in self.info.parts:
            raise NotFoundError(
                f"the checkpoint {self.info.name!r} has no part {part!r}; its parts are "
                f"{self.info.parts}"
            )

    def kept_in_state(self, part: str) -> dict[str, tuple[str, str]]:
        """The part and the name for each of a model's tensors that its folder had no place for, or
        has only in another dtype."""
        prefix, own = name_in_state(part, ""), self.tensors[part]
        names = [name for name in self.tensors[STATE_PART] if name.startswith(prefix)]
        places = {name.removeprefix(prefix): (STATE_PART, name) for name in names}
        # One original serves a whole tie.
        of_ties = {own[name].kept_name: place for name, place in places.items() if name in own}
        cast = {n: of_ties[t.kept_name] for n, t in own.items() if t.kept_name in of_ties}
        return cast | places

    def config(self, part: str) -> dict[str, Any]:
        """A model's config.json. It is empty if there is none that holds a JSON object."""
        try:
            config = json.loads(self.checkpoint.read_file(qualified(part, "config.json")))
        except (NotFoundError, ValueError, RecursionError):
            return {}
        return config if isinstance(config, dict) else {}

    def reserved(self, key: str, part: str) -> dict[str, Any]:
        """What one of the reserved keys holds for a model, by name."""
        entries: dict[str, Any] = self.values.get(key, {}).get(part, {})
        return entries

    def own(self, node: _tree.Node, path: _tree.Path) -> tuple[_tree.Node, bool]:
        """For what was saved as ("own", node): this rank's node, and True. Where the ranks gave
        different ones and none is this rank's: the lowest rank's, and False."""
        if not _tree.is_marked(node, "per_rank"):
            return node, True
        is_own = self.has_same_ranks and self.rank in node[1]
        key = self.rank if is_own else min(node[1])
        return self.checkpoint.read_per_rank(list(path), key), is_own

    def is_of_other_ranks(self, node: _tree.Node) -> bool:
        """Whether it has tensors that differed between the ranks, whose number has changed."""
        if self.has_same_ranks:
            return False
        return any(self.tensors[STATE_PART][name].differs for name in _tree.tensor_names(node))

    def read_now(
        self,
        place: tuple[str, str],
        tensor: Any,
        *,
        buffers: Buffers,
        timeout: float | None,
        as_rank: int | None = None,
    ) -> None:
        """Fills one tensor, whatever its dtype, without the other ranks. Where the saving ranks
        differed, it gets the copy that a load would, or that of `as_rank`."""
        self.read_all({place: tensor}, buffers, timeout, as_rank)

    def read_all(
        self,
        tensors: Mapping[tuple[str, str], Any],
        buffers: Buffers,
        timeout: float | None,
        as_rank: int | None = None,
    ) -> None:
        wanted = Wanted(self, cast=True)
        for place, tensor in tensors.items():
            label = repr(qualified(*place))
            wanted.add(*place, layout_of(tensor, label), label)
        state = StateBuilder(Purpose.LOAD, buffers, timeout=timeout)
        wanted.hand_to(state)
        state.follow_queued()
        reader = (
            (self.rank, self.world_size) if as_rank is None else (as_rank, self.info.world_size)
        )
        self.checkpoint.read_as(state.native, *reader, timeout)
        state.mark_written()

    def traits_of(self, name: str) -> dict[str, Any]:
        """The traits of a tensor in the state part, as in Framework.traits_of."""
        if name not in self._traits:
            return {}
        traits: dict[str, Any] = self.own(self._traits[name], (_tree.TRAITS_KEY, name))[0]
        return traits

    @functools.cached_property
    def _traits(self) -> _tree.Node:
        return self.values.get(_tree.TRAITS_KEY, {})

    def other_layout(self, label: str, advice: str) -> LayoutError:
        """For state that differed between the ranks, when those are now laid out otherwise."""
        return LayoutError(
            f"{label} differs between the {self.info.world_size} ranks that saved "
            f"{self.info.name!r}, and nothing says how to deal it out to this job's "
            f"{self.world_size}; resume with the ranks and the sharding that saved it, or {advice}"
        )


def _reopen(open_again: Opener, info: Info) -> Source:
    return Source(open_again(info), open_again)


class Wanted:
    """Where each stored tensor is to go. One may go to several places."""

    def __init__(self, source: Source, *, cast: bool) -> None:
        self._source = source
        self._cast = cast
        self._entries: dict[tuple[str, str], tuple[Layout, str, str | None]] = {}
        self._assembled: list[tuple[str, Layout, str, str | None, _native.Assembly]] = []

    def add(self, part: str, name: str, layout: Layout, label: str, *, cast: bool = False) -> None:
        stored_dtype = self._dtype_to_convert(part, name, layout, label, cast=cast or self._cast)
        if earlier := self._entries.get((part, name)):
            if earlier[0][:2] != layout[:2]:
                raise LayoutError(
                    f"{label} and {earlier[1]} differ in dtype or shape, but are one tensor in "
                    "the checkpoint"
                )
            layout = layout._replace(pieces=earlier[0].pieces + layout.pieces)
        self._entries[part, name] = layout, label, stored_dtype

    def add_assembled(
        self, part: str, first: str, layout: Layout, label: str, assembly: _native.Assembly
    ) -> None:
        """For a tensor that is made of stored ones, of which `first` is one."""
        stored_dtype = self._dtype_to_convert(part, first, layout, label, cast=self._cast)
        self._assembled.append((part, layout, label, stored_dtype, assembly))

    def hand_to(self, state: StateBuilder) -> None:
        for (part, name), (layout, label, stored_dtype) in self._entries.items():
            state.add(part, name, layout, label, stored_dtype=stored_dtype)
        for part, layout, label, stored_dtype, assembly in self._assembled:
            state.add(part, label, layout, label, stored_dtype=stored_dtype, assembly=assembly)

    def _dtype_to_convert(
        self, part: str, name: str, layout: Layout, label: str, *, cast: bool
    ) -> str | None:
        stored = self._source.tensors[part].get(name)
        if stored is None or stored.dtype == layout.dtype:
            return None
        if not cast:
            raise LayoutError(
                f"{label} is {layout.dtype} here but {stored.dtype} in the checkpoint "
                f"{self._source.info.name!r}; pass cast=True to convert it"
            )
        if stored.dtype not in _dtypes.STORED_NAME:
            raise LayoutError(f"{label} is stored as {stored.dtype}, which Python lacks")
        return stored.dtype
