"""The tensors anywhere in an optimizer's state, which come back as the kind that they were.

Beside a plain reference and tree.py's TENSOR_SUBCLASS, a tensor is stored as one of

    PLACED  [anchor, placements, node]   a DTensor on the mesh of the parameter `anchor`. Without
                                         placements it is sharded like that parameter. If they are
                                         partial, `node` is [shape, the local tensor, the mesh]
    LOCAL   [cut, node]                  a plain tensor that goes with this rank's shard
    VIEW    [node, dtype, offset, shape, strides]   into bytes that other tensors share
"""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import torch

from tiepoint._adapters.torch import (
    dtensor,
    placements as _placements,
    subclasses,
    tensors as torch_tensors,
)
from tiepoint._core import compounds, layout as _layout, tree as _tree
from tiepoint._core.state import STATE_PART, Copies
from tiepoint._core.tree import Node, Path, label_of
from tiepoint._errors import LayoutError
from tiepoint._load import restore as _restore
from tiepoint._load.load_model import Context
from tiepoint._load.optimizer_entries import WITHOUT_IT
from tiepoint._save import encode as _encode
from tiepoint._shard import Shape

PLACED, LOCAL, VIEW = "placed", "local", "view"
# The anchor of state that is stored by name is its own parameter.
OWN_PARAMETER = ""
# What FSDP1 makes of a parameter.
FLAT = "flat"


def cut_of(parameter: torch.Tensor, *, is_flat: bool) -> str:
    """How the parameter is sharded, in words that all ranks agree on. "" if it is whole."""
    if not torch_tensors.is_dtensor(parameter):
        return FLAT if is_flat else ""
    spec = parameter._spec  # type: ignore[attr-defined]
    return f"{list(spec.mesh.shape)} {list(map(_placements.words_for, spec.placements))}"


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    waiting, seen = [value], {}
    while waiting:
        item = waiting.pop()
        if isinstance(item, torch.Tensor):
            yield item
        elif not isinstance(item, (str, int, float)) and id(item) not in seen:
            seen[id(item)] = item
            if type(item) in _tree.LIST_TAGS:
                waiting += item
            elif parts := compounds.take_apart(item, objects=True):
                waiting += parts.items


def shared_storages(value: Any) -> set[int]:
    """The addresses of those in which different tensors of `value` overlap."""
    spans: dict[int, dict[Hashable, tuple[int, int]]] = collections.defaultdict(dict)
    for tensor in tensors_in(value):
        if (
            type(tensor) in torch_tensors.PLAIN_TYPES
            and torch_tensors.is_ordinary(tensor)
            and tensor.numel()
        ):
            steps = zip(tensor.shape, tensor.stride(), strict=True)
            length = (1 + sum((n - 1) * step for n, step in steps)) * tensor.itemsize
            span = tensor.data_ptr(), tensor.data_ptr() + length
            spans[tensor.untyped_storage().data_ptr()][torch_tensors.view_of(tensor)] = span
    ordered = {address: sorted(found.values()) for address, found in spans.items()}
    return {
        address
        for address, found in ordered.items()
        if any(after[0] < before[1] for before, after in itertools.pairwise(found))
    }


def _traits(tensor: Any, usual_strides: Shape | None = None) -> dict[str, Any]:
    """What a new tensor would not have, if that is contiguous or has the usual strides."""
    traits: dict[str, Any] = {}
    if tensor.requires_grad or isinstance(tensor, torch.nn.Parameter):
        traits |= {
            "grad": tensor.requires_grad,
            "parameter": isinstance(tensor, torch.nn.Parameter),
        }
    if tensor.stride() != usual_strides and (usual_strides or not tensor.is_contiguous()):
        strides = torch_tensors.odd_strides(tensor)
        traits["strides"] = strides or list(torch.empty(tensor.shape, device="meta").stride())
    return traits


class TensorEncoder:
    """For one optimizer. A tensor that it holds in several places is stored once."""

    def __init__(self, encoder: _encode.Encoder, *, compares_views: bool) -> None:
        self._encoder = encoder
        self._identity: Callable[[Any], Hashable] = torch_tensors.view_of if compares_views else id
        self._nodes: dict[Hashable, tuple[Any, Node]] = {}

    def scope(self, anchors: Mapping[str, Any], cut: str = "") -> _encode.Scope:
        """For values whose DTensors lie on the meshes of these parameters."""

        def tensor(value: Any, path: Path) -> Node:
            if not isinstance(value, torch.Tensor):
                return None
            return self.once(value, lambda: self.node(value, path, anchors, cut))

        return _encode.Scope(copies=Copies.OWN, in_object=True, tensor=tensor)

    def once(self, value: torch.Tensor, make: Callable[[], Node]) -> Node:
        key = self._identity(value)
        if key not in self._nodes:
            self._nodes[key] = value, make()
        return self._nodes[key][1]

    def like_parameter(self, value: Any, parameter: Any, path: Path, copies: Copies) -> Node:
        if subclasses.is_composite(value):
            return self._composite(value, path, copies)
        reference = self._encoder.reference(value, path, copies=copies)
        self._encoder.note_traits(reference, _traits(value, parameter.stride()))
        return _tree.tagged(_tree.LIKE_PARAMETER, reference)

    def node(self, value: Any, path: Path, anchors: Mapping[str, Any], cut: str) -> Node:
        if torch_tensors.is_dtensor(value):
            return self._placed(value, path, anchors)
        node = self._whole(value, path, anchors)
        goes_with_shard = value.numel() > 1 if cut == FLAT else cut and value.ndim
        return _tree.tagged(LOCAL, [cut, node]) if goes_with_shard else node

    def _whole(self, value: Any, path: Path, anchors: Mapping[str, Any]) -> Node:
        path = _tree.with_shape(path, value.shape)
        if subclasses.is_composite(value):
            return self._composite(value, path, Copies.OWN)
        reference = self._encoder.reference(value, path, copies=Copies.OWN)
        # State that goes by name goes to its parameter's device.
        has_device = OWN_PARAMETER not in anchors and not value.is_cpu
        device = {"device": value.device.type} if has_device else {}
        self._encoder.note_traits(reference, _traits(value) | device)
        return reference

    def _placed(self, value: Any, path: Path, anchors: Mapping[str, Any]) -> Node:
        beside = {
            name: parameter
            for name, parameter in anchors.items()
            if torch_tensors.is_dtensor(parameter) and parameter.device_mesh == value.device_mesh
        }
        placements: Any = list(map(_placements.words_for, value.placements))
        if not beside or not _placements.are_known(placements):
            raise LayoutError(
                f"{label_of(path)} is a DTensor whose mesh no parameter has, or whose placement is "
                "not PyTorch's own; have the optimizer's state_dict() give its local tensor"
            )
        if _placements.is_partial(placements):
            local = self._whole(value._local_tensor, path, anchors)
            fields = [list(value.shape), local, value.device_mesh.mesh.tolist()]
            return _tree.tagged(PLACED, [next(iter(beside)), placements, fields])
        alike = (
            n
            for n, p in beside.items()
            if (p.shape, p.placements) == (value.shape, value.placements)
        )
        if (anchor := next(alike, None)) is None:
            anchor = next(iter(beside))
        else:
            placements = None
        if subclasses.is_composite(value):
            node = self._composite(value, path, Copies.MAY_DRIFT)
        else:
            node = self._encoder.reference(value, path, copies=Copies.MAY_DRIFT)
            self._encoder.note_traits(node, _traits(value))
        return _tree.tagged(PLACED, [anchor, placements, node])

    def _composite(self, value: Any, path: Path, copies: Copies) -> Node:
        encoder, inner = self._encoder, subclasses.inner_tensors(value) or {}
        fields = {
            "recipe": encoder.encode(subclasses.recipe_of(value), path, _encode.Scope(inline=True)),
            "shape": list(value.shape),
            "tensors": {
                n: encoder.reference(t, (*path, n), copies=copies) for n, t in inner.items()
            },
        }
        return _tree.tagged(_tree.TENSOR_SUBCLASS, fields)


class TensorRestorer:
    """For one optimizer. With `reuses` it loads into the memory that the optimizer has, where that
    fits. Loading code of the optimizer's own must not be handed that, as it may clear it first."""

    def __init__(self, context: Context, parameters: list[Any], *, reuses: bool) -> None:
        self._context, self._source = context, context.source
        self._stored = context.source.tensors[STATE_PART]
        self._tensors: dict[str, Any] = {}
        self._parameters, self._reuses = parameters, reuses

    @functools.cached_property
    def _taken(self) -> set[int]:
        """The addresses of what must not be loaded into once more."""
        return {
            torch_tensors.local_of(p).data_ptr()
            for p in self._parameters
            if torch_tensors.is_ordinary(p)
        }

    def scope(
        self, anchors: Mapping[str, Any], device_for: Callable[[Path, Any], Any], cut: str | None
    ) -> _restore.Scope:
        """`device_for` is given a tensor's path and traits. `cut` is that of the parameter whose
        state this is, or None."""

        def tensor(node: Node, given: Any, path: Path) -> _restore.Finish | None:
            value = self._tensor(node, given, path, anchors, device_for, cut)
            return None if value is None else lambda: value

        return _restore.Scope(in_object=True, tensor=tensor)

    def like(
        self,
        node: Node,
        parameter: Any,
        current: Any,
        device: Any,
        path: Path,
        casts: Mapping[str, str] | None = None,
    ) -> Any:
        """For a reference or a subclass that is to be sharded as `parameter`, which may be a mere
        pattern on the meta device. `casts` has the dtypes to load some stored ones as."""
        tag, bare = _tree.untagged(node)
        if tag == _tree.TENSOR_SUBCLASS:
            return self._composite(bare, parameter, device, path)
        name = bare[1]
        if name not in self._tensors:
            traits = self._source.traits_of(name)
            dtype = self._stored[name].dtype
            dtype = casts.get(dtype, dtype) if casts else dtype
            tensor = self.memory_for(parameter, current, dtype, device, traits)
            label = label_of(path)
            layout = torch_tensors.layout_of(tensor, label)
            self._context.wanted.add(STATE_PART, name, layout, label)
            self._tensors[name] = tensor
        return self._tensors[name]

    def memory_for(
        self, parameter: Any, current: Any, dtype: str, device: Any, traits: Mapping[str, Any]
    ) -> Any:
        if current is not None and self._fits(current, parameter, dtype, traits):
            self._taken.add(torch_tensors.local_of(current).data_ptr())
            return current
        is_plain = type(parameter) in torch_tensors.PLAIN_TYPES
        if (
            not is_plain
            and subclasses.is_composite(parameter)
            and not torch_tensors.is_dtensor(parameter)
        ):
            parameter = torch.empty(parameter.shape, device="meta")
        if "strides" in traits:
            tensor = _strided_like(parameter, dtype, device, traits["strides"])
        elif is_plain and parameter.is_contiguous():
            # empty_like is slow on the meta device.
            kind = torch_tensors.dtype_named(dtype)
            tensor = torch.empty(parameter.shape, dtype=kind, device=device)
        else:
            tensor = torch_tensors.allocate_like(parameter, dtype, device)
        if traits.get("parameter"):
            return torch.nn.Parameter(tensor, requires_grad=traits["grad"])
        return tensor.requires_grad_() if traits.get("grad") else tensor

    def refuse_of_other_ranks(self, node: Node, path: Path) -> None:
        if self._source.is_of_other_ranks(node):
            raise self._source.other_layout(label_of(path), WITHOUT_IT)

    def _fits(self, current: Any, parameter: Any, dtype: str, traits: Mapping[str, Any]) -> bool:
        return (
            self._reuses
            and isinstance(current, torch.Tensor)
            and torch_tensors.is_ordinary(current)
            and torch_tensors.dtype_name(current.dtype) == dtype
            and current.shape == parameter.shape
            and getattr(current, "placements", None) == getattr(parameter, "placements", None)
            and current.stride() == tuple(traits.get("strides", parameter.stride()))
            and current.requires_grad == traits.get("grad", False)
            and torch_tensors.local_of(current).data_ptr() not in self._taken
        )

    def _tensor(
        self,
        node: Node,
        given: Any,
        path: Path,
        anchors: Mapping[str, Any],
        device_for: Callable[[Path, Any], Any],
        cut: str | None,
    ) -> Any:
        tag, bare = _tree.untagged(node)
        if tag == PLACED:
            return self._placed(bare, anchors[bare[0]], given, device_for(path, None), path)
        if tag == VIEW:
            data = self._whole(bare[0], None, device_for, path).untyped_storage()
            empty = torch.empty(0, dtype=torch_tensors.dtype_named(bare[1]), device=data.device)
            return _view(empty.set_(data), bare[2:], label_of(path))
        if tag == LOCAL:
            differs = any(self._stored[name].differs for name in _tree.tensor_names(bare[1]))
            if differs and bare[0] != cut:
                raise self._source.other_layout(label_of(path), WITHOUT_IT)
            return self._whole(bare[1], given, device_for, path)
        if tag == _tree.LIKE_PARAMETER:  # The parameter's state holds it in a second place.
            return self.like(node, anchors[OWN_PARAMETER], given, device_for(path, None), path)
        if tag != _tree.TENSOR_SUBCLASS and (tag or not _tree.is_marked(node, "tensor")):
            return None
        shape = self._shape_of(node)
        if cut == FLAT and torch.Size(shape).numel() > 1:
            raise LayoutError(
                f"{label_of(path)} goes with the whole parameter, which FSDP1 cuts anywhere; shard "
                f"the model with fully_shard, or {WITHOUT_IT}"
            )
        if not cut or cut == FLAT or not shape:
            return self._whole(node, given, device_for, path)
        # It was saved beside a whole parameter, and must now compute with a DTensor.
        self.refuse_of_other_ranks(node, path)
        parameter = anchors[OWN_PARAMETER]
        pattern = (
            parameter if parameter.shape == shape else _placements.pattern(parameter, shape, [])
        )
        return self.like(node, pattern, given, device_for(path, None), path)

    def _shape_of(self, node: Node) -> Shape:
        tag, bare = _tree.untagged(node)
        return tuple(bare["shape"]) if tag == _tree.TENSOR_SUBCLASS else self._stored[bare[1]].shape

    def _whole(
        self, node: Node, given: Any, device_for: Callable[[Path, Any], Any], path: Path
    ) -> Any:
        self.refuse_of_other_ranks(node, path)
        traits = self._source.traits_of(node[1]) if _tree.is_marked(node, "tensor") else None
        pattern = _pattern_of(self._shape_of(node))
        return self.like(node, pattern, given, device_for(path, traits), path)

    def _placed(self, fields: Node, anchor: Any, given: Any, device: Any, path: Path) -> Any:
        _, placements, node = fields
        if not _placements.is_partial(placements):
            shape = self._shape_of(node)
            pattern = (
                anchor if placements is None else _placements.pattern(anchor, shape, placements)
            )
            return self.like(node, pattern, given, device, path)
        return self._partial(placements, node, anchor, device, path)

    def _partial(
        self, placements: list[Any], fields: Node, anchor: Any, device: Any, path: Path
    ) -> Any:
        """Each rank gets its own term back. On another mesh, all get the terms' result."""
        (shape, node, ranks), is_sharded = fields, torch_tensors.is_dtensor(anchor)
        if is_sharded and self._source.has_same_ranks and anchor.device_mesh.mesh.tolist() == ranks:
            local = self._whole(node, None, lambda *_: device, path)
            return dtensor.like(_placements.pattern(anchor, tuple(shape), placements), local)
        mesh, stored = torch.tensor(ranks), self._stored[node[1]]

        def local_of(position: int) -> torch.Tensor:
            local = torch_tensors.allocate(stored.dtype, stored.shape)
            rank = int(mesh.flatten()[position])
            self._context.read_now((STATE_PART, node[1]), local, as_rank=rank)
            return local

        value = _placements.reduced(placements, list(mesh.shape), local_of)
        if value is None:
            raise self._source.other_layout(label_of(path), WITHOUT_IT)
        value = value.to(device)
        return (
            dtensor.like(_placements.pattern(anchor, tuple(shape), []), value)
            if is_sharded
            else value
        )

    def _composite(self, fields: Node, parameter: Any, device: Any, path: Path) -> Any:
        names = {key: node[1] for key, node in fields["tensors"].items()}
        stored = {key: self._stored[name] for key, name in names.items()}

        def allocate(key: str, shape: Shape) -> torch.Tensor:
            dtype = torch_tensors.dtype_named(stored[key].dtype)
            return torch.empty(shape, dtype=dtype, device=device)

        recipe, label = self._context.restorer.plan(fields["recipe"], None, path)(), label_of(path)
        shapes = {key: tensor.shape for key, tensor in stored.items()}
        tensor = subclasses.rebuilt(recipe, shapes, parameter, allocate, label)
        for key, inner in (subclasses.inner_tensors(tensor) or {}).items():
            self._context.wanted.add(STATE_PART, names[key], _layout.layout_of(inner, label), label)
        return tensor


@functools.lru_cache(maxsize=256)
def _pattern_of(shape: Shape) -> torch.Tensor:
    return torch.empty(shape, device="meta")


def _strided_like(parameter: Any, dtype: str, device: Any, strides: list[int]) -> Any:
    kind = torch_tensors.dtype_named(dtype)
    if not torch_tensors.is_dtensor(parameter):
        return torch.empty_strided(parameter.shape, strides, dtype=kind, device=device)
    order = sorted(range(len(strides)), key=lambda axis: -strides[axis])
    local = torch.empty_permuted(
        torch_tensors.local_of(parameter).shape, order, dtype=kind, device=device
    )
    whole = torch.empty_permuted(parameter.shape, order, device="meta")
    return dtensor.maker_like(parameter, stride=whole.stride())(local)


def _view(whole: torch.Tensor, place: list[Any], label: str) -> torch.Tensor:
    offset, shape, strides = place
    try:
        return whole.as_strided(shape, strides, offset)
    except RuntimeError:
        raise LayoutError(f"{label} lies outside the memory that was saved for it") from None
