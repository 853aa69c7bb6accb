"""Megatron Core trains, and transformers opens what it saves."""

import copy
import shutil

import pytest
import torch
import transformers

import tiepoint
import tiepoint.megatron
from checks import assert_same
from megatron_jobs import CONFIGS, gpt, tokens, train
from ranks import in_processes

# For four ranks and for three: the sizes of tensor, pipeline and expert parallelism.
LAYOUTS = dict.fromkeys(CONFIGS, ((2, 2, 1), (1, 3, 1))) | {"mixtral": ((1, 2, 2), (1, 1, 3))}


def assert_served(path, expected):
    served, report = transformers.AutoModelForCausalLM.from_pretrained(
        path, output_loading_info=True
    )
    assert not any(report.values())
    torch.testing.assert_close(served(tokens(0)).logits, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", CONFIGS)
def test_four_ranks_write_what_from_pretrained_opens_and_resume_exactly(tmp_path, kind):
    def job(name, last, ranks=4):
        return in_processes(ranks, train, tmp_path / name, kind, last, LAYOUTS[kind][4 - ranks])[-1]

    initial, unbroken = job("unbroken", 4)
    assert not torch.allclose(initial, unbroken, atol=0.01)
    assert_served(tmp_path / "unbroken/step-4", unbroken)

    for name in ("run", "three"):
        shutil.copytree(tmp_path / "unbroken/step-2", tmp_path / name / "step-2")
    halfway, resumed = job("run", 4)
    assert_same(resumed, unbroken)
    found, expected = (
        tiepoint.open(tmp_path / name).load("step-4") for name in ("run", "unbroken")
    )
    assert_same(
        [found.model, found.extra["optimizer"]], [expected.model, expected.extra["optimizer"]]
    )

    # Without tensor parallelism, its vocabulary is padded less.
    loaded, trained = job("three", 3, ranks=3)
    torch.testing.assert_close(loaded, halfway, rtol=1e-4, atol=1e-4)
    assert_served(tmp_path / "three/step-3", trained)


def refusals(folder):
    def refusal(kind, published=None, **changes):
        config = copy.deepcopy(CONFIGS[published or kind]).to_dict() | changes
        with pytest.raises(tiepoint.UsageError) as error:
            tiepoint.megatron.save(ckpt, "a", gpt(kind, 0).sharded_state_dict(), config=config)
        return str(error.value)

    with tiepoint.Checkpointer(folder) as ckpt:
        assert "not those of 'gpt2'" in refusal("llama", model_type="gpt2")
        assert "has 6 layers, and that of the config has 5" in refusal("llama", num_hidden_layers=5)
        assert "[56, 16] as the shape" in refusal("llama", vocab_size=99)
        assert "32 rows in 'self_attention.linear_qkv" in refusal("llama", num_key_value_heads=4)
        assert "has 'output_layer.weight'" in refusal("llama", tie_word_embeddings=True)
        assert "lacks 'output_layer.weight'" in refusal("qwen2", tie_word_embeddings=False)
        assert "has 'self_attention.linear_qkv.bias'" in refusal("qwen2", model_type="llama")
        assert "has 'mlp.router.weight'" in refusal("mixtral", "llama")
        sharded = gpt("llama", 0).sharded_state_dict()
        tiepoint.megatron.save(ckpt, "a", sharded, config={"model_type": "gpt2"}, names="memory")
        return [info.name for info in ckpt.list()]


def test_a_config_of_another_model_is_refused(folder):
    assert in_processes(1, refusals, folder) == [["a"]]
