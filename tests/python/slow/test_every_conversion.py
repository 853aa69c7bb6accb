"""Every entry in transformers' table of conversions, with save_pretrained as the control."""

import pytest
import torch
from transformers import conversion_mapping

import published
import tiepoint
from checks import assert_same, on_disk, weights
from ranks import on_threads
from tiepoint._core.model import describe

MOST_ELEMENTS = 30_000_000


def in_rows(model, ckpt):
    """Threads have no process group for DTensors, so the ranks' rows are described by hand."""
    described, shards = describe(model), {}
    for name, tensor in described.tensors.items():
        if tensor.ndim:
            begin, end = (len(tensor) * r // ckpt.world_size for r in (ckpt.rank, ckpt.rank + 1))
            offset = (begin,) + (0,) * (tensor.ndim - 1)
            shard = tiepoint.Shard(tensor.detach()[begin:end], tensor.shape, offset)
            described.tensors[name] = shards.setdefault(id(tensor), shard)
    return described


@pytest.mark.parametrize("key", sorted(conversion_mapping._build_checkpoint_conversion_mapping()))
def test_two_ranks_write_what_save_pretrained_does_and_three_load_it(key, folder):
    try:
        kind = published.class_of(key)
        config = published.small_config(kind)
        with torch.device("meta"):
            elements = sum(tensor.numel() for tensor in kind(config).state_dict().values())
        assert elements <= MOST_ELEMENTS, "it stays large"
        model = published.small(key, config=config)
        expected = published.by_save_pretrained(model)
    except Exception as error:
        pytest.skip(f"transformers cannot build and save it small: {type(error).__name__}")

    def save():
        return on_disk(on_threads(folder, 2, lambda ckpt: ckpt.save("a", in_rows(model, ckpt)))[0])

    if key.startswith("inkling2"):
        # Its head is published with rows of zeros added, which is no move.
        with pytest.warns(tiepoint.CheckpointWarning, match="^'lm_head.weight' are .*new_zeros"):
            stored = save()
        del stored["lm_head.weight"]
        assert len(stored) == len(expected) - 1
        assert_same(stored, {name: expected[name] for name in stored})
    else:
        assert_same(save(), expected)

    saved = weights(model)
    for tensor in model.state_dict().values():
        tensor.zero_()
    on_threads(folder, 3, lambda ckpt: ckpt.load("a", in_rows(model, ckpt).tensors))
    assert_same(weights(model), saved)
