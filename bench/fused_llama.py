"""A Llama as pretraining frameworks hold it, and the function that gives its published names."""

from __future__ import annotations

from typing import Any

from bench.shapes import EMBEDDING, RANKS, Shapes

_HEAD_SIZE, _GROUPS, _QUERIES = 64, 8, 4
_PADDING = 32 * RANKS


def fused(shapes: Shapes) -> Shapes:
    """With one matrix for attention's three, one for the gate and the up projection, and a padded
    vocabulary."""
    held: Shapes = {}
    for name, shape in shapes.items():
        if name == EMBEDDING:
            held[name] = (shape[0] + _PADDING, shape[1])
        elif "q_proj" in name:
            held[name.replace("q_proj", "qkv")] = (_GROUPS * (_QUERIES + 2) * _HEAD_SIZE, shape[1])
        elif "gate_proj" in name:
            held[name.replace("gate_proj", "gate_up")] = (2 * shape[0], shape[1])
        elif not any(word in name for word in ("k_proj", "v_proj", "up_proj")):
            held[name] = shape
    return held


def to_hf(state_dict: dict[str, Any]) -> dict[str, Any]:
    made = {}
    for name, tensor in state_dict.items():
        if name == EMBEDDING:
            made[name] = tensor[:-_PADDING]
        elif "qkv" in name:
            q, k, v = tensor.view(_GROUPS, _QUERIES + 2, _HEAD_SIZE, -1).split([_QUERIES, 1, 1], 1)
            # The rotary embedding's pairs are neighbours in memory, and half a head apart on disk.
            q, k = (part.unflatten(2, (-1, 2)).transpose(2, 3) for part in (q, k))
            for kind, part in zip("qkv", (q, k, v), strict=True):
                made[name.replace("qkv", f"{kind}_proj")] = part.reshape(-1, tensor.shape[1])
        elif "gate_up" in name:
            for kind, part in zip(("gate", "up"), tensor.chunk(2), strict=True):
                made[name.replace("gate_up", f"{kind}_proj")] = part
        else:
            made[name] = tensor
    return made
