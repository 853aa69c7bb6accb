"""The shapes of the workloads. All tensors are bf16, unless they say otherwise."""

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


def narrow_llama(size: float = 1) -> Shapes:
    """0.73 GB in fp32. Its smallest matrices are 1 MiB for each of four hosts."""
    shapes: Shapes = {EMBEDDING: (8 * math.ceil(4000 * size), 1024)}
    for number in range(max(round(9 * size), 1)):
        layer: Shapes = {f"self_attn.{kind}_proj": (1024, 1024) for kind in "qkvo"}
        layer |= {"mlp.gate_proj": (4096, 1024), "mlp.up_proj": (4096, 1024)}
        layer |= {"mlp.down_proj": (1024, 4096)}
        layer |= {"input_layernorm": (1024,), "post_attention_layernorm": (1024,)}
        shapes |= {f"model.layers.{number}.{name}.weight": shape for name, shape in layer.items()}
    return shapes
