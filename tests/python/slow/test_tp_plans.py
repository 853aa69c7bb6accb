"""Models that transformers shards by a `tp_plan`. Its releases do that in different ways."""

import pytest
import transformers

import tiepoint
import training
from checks import assert_same, on_disk, weights
from models import tiny
from ranks import in_processes

RELEASE = tuple(map(int, transformers.__version__.split(".")[:2]))


def save_or_be_refused(base, folder):
    training.as_launched()
    plan = {"tp_plan": "auto"}
    if RELEASE >= (5, 15):
        plan = {"distributed_config": transformers.distributed.DistributedConfig(tp_size=2)}
    model = transformers.LlamaForCausalLM.from_pretrained(base, **plan)
    with tiepoint.Checkpointer(folder) as ckpt:
        if not (5, 1) <= RELEASE < (5, 16):
            return ckpt.save("a", model)
        for options in ({}, {"may_differ": ["*"]}):
            with pytest.raises(tiepoint.UsageError, match="tp_plan of transformers .* has cut"):
                ckpt.save("a", model, **options)
        assert not ckpt.list()
    return None


def test_it_is_saved_whole_or_refused_by_name(folder, tmp_path):
    model = tiny("llama", vocab_size=40, tie_word_embeddings=False)
    model.save_pretrained(tmp_path / "base")
    if info := in_processes(2, save_or_be_refused, tmp_path / "base", folder)[0]:
        assert_same(on_disk(info), weights(model))
