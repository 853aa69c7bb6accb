"""From the keys of a GPTModel's sharded state dict to the names that transformers publishes."""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from tiepoint._errors import UsageError, listing

# For each type of model that is known: where its experts are, and what it calls their gate, up and
# down projections.
_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
_TYPES = {
    **dict.fromkeys(["llama", "mistral", "qwen2", "qwen3", "qwen3_moe"], ("mlp", _PROJECTIONS)),
    "mixtral": ("block_sparse_moe", ("w1", "w3", "w2")),
}
_EMBEDDING, _HEAD = "embedding.word_embeddings.weight", "output_layer.weight"
_RENAMED_IN_LAYER = {
    "self_attention.linear_qkv.layer_norm_weight": "input_layernorm.weight",
    "self_attention.linear_proj.weight": "self_attn.o_proj.weight",
    "self_attention.q_layernorm.weight": "self_attn.q_norm.weight",
    "self_attention.k_layernorm.weight": "self_attn.k_norm.weight",
    "mlp.linear_fc1.layer_norm_weight": "post_attention_layernorm.weight",
    "pre_mlp_layernorm.weight": "post_attention_layernorm.weight",
    "input_layernorm.weight": "input_layernorm.weight",
}
# Layers that are all alike are stacked under one key, without a number.
_IN_LAYER = re.compile(r"decoder\.layers\.(?:(\d+)\.)?(.+)")


@dataclasses.dataclass(frozen=True)
class ToPublished:
    """A function for `names=`. Two for the same config are equal, so it is traced once."""

    config_json: str

    def __post_init__(self) -> None:
        if (kind := json.loads(self.config_json).get("model_type")) not in _TYPES:
            raise UsageError(
                f"tiepoint.megatron knows the names of {listing(sorted(_TYPES))}, and not those of "
                f'{kind!r}; give a function as names=, or names="memory"'
            )

    def __call__(self, state_dict: Mapping[str, Any]) -> dict[str, Any]:
        return _Model(json.loads(self.config_json)).published(state_dict)


class _Model:
    """It refuses what the config's model has no place for, since that would compute otherwise."""

    def __init__(self, config: dict[str, Any]) -> None:
        self._config, self._type = config, config["model_type"]
        self._heads, self._hidden = self._size("num_attention_heads"), self._size("hidden_size")
        self._groups = config.get("num_key_value_heads") or self._heads
        self._head_size = config.get("head_dim") or self._hidden // self._heads
        has_bias = self._type == "qwen2" or config.get("attention_bias", False)
        # The keys that only some models have, with whether this one must.
        self._optional = {
            _HEAD: not config.get("tie_word_embeddings", False),
            "self_attention.linear_qkv.bias": has_bias,
            "self_attention.q_layernorm.weight": self._type.startswith("qwen3"),
            "mlp.router.weight": self._type in ("mixtral", "qwen3_moe"),
        }

    def _size(self, key: str) -> int:
        if type(size := self._config.get(key)) is not int:
            raise UsageError(f"the config must give {key} as a number, not {size!r}")
        return size

    def published(self, state_dict: Mapping[str, Any]) -> dict[str, Any]:
        made: dict[str, Any] = {}
        layers: set[int] = set()
        keys: set[str] = set()
        for key, tensor in state_dict.items():
            if key.endswith("_extra_state"):
                continue
            if (found := _IN_LAYER.fullmatch(key)) is None:
                made |= [self._outside_layers(key, tensor)]
                keys.add(key)
                continue
            keys.add(found[2])
            for number, one in enumerate(tensor) if found[1] is None else [(int(found[1]), tensor)]:
                layers.add(number)
                made |= {f"model.layers.{number}.{n}": t for n, t in self._in_layer(found[2], one)}
        _require("layers", len(layers), self._size("num_hidden_layers"))
        for key, is_wanted in self._optional.items():
            if is_wanted != (key in keys):
                has, wants = ("lacks", "has") if is_wanted else ("has", "lacks")
                raise UsageError(f"the model {has} {key!r}, which that of the config {wants}")
        return made

    def _outside_layers(self, key: str, tensor: Any) -> tuple[str, Any]:
        if key == "decoder.final_layernorm.weight":
            return "model.norm.weight", tensor
        if key not in (_EMBEDDING, _HEAD):
            raise self._unknown(key)
        # The rows after those are padding.
        rows = tensor[: self._size("vocab_size")]
        _require(
            f"as the shape of {key!r}", [*rows.shape], [self._size("vocab_size"), self._hidden]
        )
        return "lm_head.weight" if key == _HEAD else "model.embed_tokens.weight", rows

    def _in_layer(self, key: str, tensor: Any) -> Iterator[tuple[str, Any]]:
        mixture, projections = _TYPES[self._type]
        if key in _RENAMED_IN_LAYER:
            yield _RENAMED_IN_LAYER[key], tensor
        elif key in ("self_attention.linear_qkv.weight", "self_attention.linear_qkv.bias"):
            for name, part in zip("qkv", self._split_attention(key, tensor), strict=True):
                yield f"self_attn.{name}_proj.{key.rpartition('.')[2]}", part
        elif key == "self_attention.linear_proj.bias" and self._config.get("attention_bias"):
            yield "self_attn.o_proj.bias", tensor
        elif key == "mlp.router.weight":
            yield f"{mixture}.gate.weight", tensor
        elif key.startswith("mlp.experts.experts."):
            width = self._config.get("moe_intermediate_size") or self._size("intermediate_size")
            for number, expert in enumerate(tensor):
                for name, part in self._feed_forward(key, expert, projections, width):
                    yield f"{mixture}.experts.{number}.{name}", part
        elif key.startswith("mlp.linear_fc"):
            width = self._size("intermediate_size")
            yield from (
                (f"mlp.{n}", t) for n, t in self._feed_forward(key, tensor, _PROJECTIONS, width)
            )
        else:
            raise self._unknown(key)

    def _split_attention(self, key: str, tensor: Any) -> list[Any]:
        """The rows go by group: its heads' queries, its key, and its value."""
        queries, rest = self._heads // self._groups, tensor.shape[1:]
        _require(
            f"rows in {key!r}", len(tensor), (self._heads + 2 * self._groups) * self._head_size
        )
        grouped = tensor.reshape(self._groups, queries + 2, self._head_size, *rest)
        return [part.reshape(-1, *rest) for part in grouped.split([queries, 1, 1], dim=1)]

    def _feed_forward(
        self, key: str, tensor: Any, names: tuple[str, ...], width: int
    ) -> list[tuple[str, Any]]:
        if key.endswith("linear_fc1.weight"):
            _require(f"rows in {key!r}, for a gate and an up projection", len(tensor), 2 * width)
            return [(f"{names[0]}.weight", tensor[:width]), (f"{names[1]}.weight", tensor[width:])]
        if key.endswith("linear_fc2.weight"):
            return [(f"{names[2]}.weight", tensor)]
        raise self._unknown(key)

    def _unknown(self, key: str) -> UsageError:
        return UsageError(
            f"a {self._type!r} model has no place for {key!r}; give a function as names=, or "
            'names="memory"'
        )


def _require(what: str, actual: object, expected: object) -> None:
    if actual != expected:
        raise UsageError(f"the model has {actual} {what}, and that of the config has {expected}")
