"""The adapter of each of torchtitan's models, with its to_hf of real tensors as the control."""

import importlib
import pkgutil

import pytest
import torch
import torchtitan.models
from torchtitan.config.parallelism import ParallelismConfig

import tiepoint
from checks import assert_same, on_disk
from ranks import on_threads

FAMILIES = {one.name for one in pkgutil.iter_modules(torchtitan.models.__path__)} - {
    "base",
    "common",
}
FLAVORS = [
    (family, flavor)
    for family in sorted(FAMILIES)
    for flavor in importlib.import_module(f"torchtitan.models.{family}").MODEL_FLAVORS
    if "debug" in flavor
]
# These adapters do more than move elements.
COMPUTING = {"deepseek_v4": "a cast to float32 on '.*tid2eid'", "kimi_k3": "ones_like on 'layers.0"}


def in_rows(state_dict, ckpt):
    shards = {}
    for tensor in state_dict.values():
        begin, end = (len(tensor) * r // ckpt.world_size for r in (ckpt.rank, ckpt.rank + 1))
        offset = (begin,) + (0,) * (tensor.ndim - 1)
        shards[id(tensor)] = tiepoint.Shard(tensor[begin:end], tensor.shape, offset)
    return {name: shards[id(tensor)] for name, tensor in state_dict.items()}


def filled(described, fill):
    """Tied names get one tensor."""
    tensors = {id(one): fill(torch.empty(one.shape, dtype=one.dtype)) for one in described.values()}
    return {name: tensors[id(one)] for name, one in described.items()}


def test_there_are_models():
    assert {"llama3", "qwen3", "deepseek_v3"} < {family for family, _ in FLAVORS} == FAMILIES


@pytest.mark.parametrize(("family", "flavor"), FLAVORS)
def test_three_ranks_write_what_to_hf_gives_and_two_load_it(folder, family, flavor):
    models = importlib.import_module(f"torchtitan.models.{family}")
    config = models.build_model_config(flavor, parallelism=ParallelismConfig())
    with torch.device("meta"):
        model = config.build()
    adapter, described = (
        model.state_dict_adapter_cls(config, None),
        model.state_dict(keep_vars=True),
    )
    torch.manual_seed(0)
    saved = filled(
        described, lambda tensor: tensor.random_(1 << 24 if tensor.itemsize > 2 else 100)
    )

    def save(ckpt):
        return ckpt.save("a", in_rows(saved, ckpt), names=adapter.to_hf)

    if family in COMPUTING:
        with pytest.raises(tiepoint.UsageError, match=COMPUTING[family]):
            on_threads(folder, 1, save)
        return
    assert_same(on_disk(on_threads(folder, 3, save)[0]), adapter.to_hf(dict(saved)))
    loaded = filled(described, torch.Tensor.zero_)
    on_threads(folder, 2, lambda ckpt: ckpt.load("a", in_rows(loaded, ckpt)))
    assert_same(loaded, saved)
