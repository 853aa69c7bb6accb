"""The shapes of the workloads. All tensors are bf16."""

from __future__ import annotations

import math

Shapes = dict[str, tuple[int, ...]]

RANKS = 4
EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


def llama(size: float = 1) -> Shapes:
    """Llama-3.2-1B without its tied head. `size` scales the vocabulary and the layers."""
    shapes: Shapes = {EMBEDDING: (RANKS * math.ceil(128256 * size / RANKS), 2048)}
    for number in range(max(round(16 * size), 1)):
        layer = {
            "self_attn.q_proj": (2048, 2048),
            "self_attn.k_proj": (512, 2048),
            "self_attn.v_proj": (512, 2048),
            "self_attn.o_proj": (2048, 2048),
            "mlp.gate_proj": (8192, 2048),
            "mlp.up_proj": (8192, 2048),
            "mlp.down_proj": (2048, 8192),
            "input_layernorm": (2048,),
            "post_attention_layernorm": (2048,),
        }
        shapes |= {f"model.layers.{number}.{name}.weight": shape for name, shape in layer.items()}
    return shapes | {"model.norm.weight": (2048,)}


def small_tensors(size: float = 1) -> Shapes:
    return {f"experts.{number}.weight": (64, 64) for number in range(math.ceil(20_000 * size))}


def total_bytes(shapes: Shapes) -> int:
    return 2 * sum(map(math.prod, shapes.values()))
