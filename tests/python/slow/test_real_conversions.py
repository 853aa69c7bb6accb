"""Published models go through import and export, straight from the hub's cache."""

from pathlib import Path

import huggingface_hub
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import tiepoint
from checks import assert_same, numbered, weights
from programs import IN_PYTHON, differences, peak_memory, run

MODELS = {
    "openai-community/gpt2": transformers.GPT2LMHeadModel,
    "FacebookAI/roberta-base": transformers.RobertaForMaskedLM,
    "google-t5/t5-small": transformers.T5ForConditionalGeneration,
}


def downloaded(name):
    transformers.AutoTokenizer.from_pretrained(name)
    huggingface_hub.hf_hub_download(name, "config.json")
    return Path(huggingface_hub.hf_hub_download(name, "model.safetensors")).parent


@pytest.mark.parametrize("name", MODELS)
def test_no_tensor_changes_and_bf16_is_pytorchs_cast(name, folder, tmp_path):
    source = downloaded(name)
    assert (source / "model.safetensors").is_symlink()
    published = load_file(source / "model.safetensors")
    run("import", source, folder / "a")
    run("export", folder / "a", tmp_path / "same")
    assert_same(load_file(tmp_path / "same" / "model.safetensors"), published)
    assert not differences(source, tmp_path / "same")
    for file in ("config.json", "tokenizer.json"):
        assert (tmp_path / "same" / file).read_bytes() == (source / file).read_bytes()

    run("export", folder / "a", tmp_path / "bf16", "--dtype=bf16", program=IN_PYTHON)
    cast = {n: t.bfloat16() if t.is_floating_point() else t for n, t in published.items()}
    assert_same(load_file(tmp_path / "bf16" / "model.safetensors"), cast)
    assert MODELS[name].from_pretrained(tmp_path / "bf16").dtype == torch.bfloat16


@pytest.mark.parametrize("name", MODELS)
def test_an_import_loads_as_from_pretrained_does(name, folder):
    run("import", downloaded(name), folder / "a")
    expected = MODELS[name].from_pretrained(name)
    model = MODELS[name](expected.config)
    # RoBERTa is published with a pooler, for which its masked language model has no use.
    loaded = tiepoint.open(folder).load("a", model, strict="roberta" not in name)
    assert not loaded.missing and all(".pooler." in one for one in loaded.unexpected)
    assert_same(weights(model), weights(expected))


def test_memory_does_not_grow_with_the_tensors(folder, tmp_path):
    large = {"w": numbered(1 << 14, 1 << 14)}
    save_file(large, tmp_path / "large.safetensors")
    torch.save({"w": large["w"].T}, tmp_path / "large.pt")
    for command in (
        ("tiepoint", "import", tmp_path / "large.safetensors", folder / "a"),
        ("tiepoint", "export", folder / "a", tmp_path / "out", "--dtype=bf16"),
        ("tiepoint", "diff", folder / "a", tmp_path / "large.safetensors"),
        (*IN_PYTHON, "import", tmp_path / "large.pt", folder / "b"),
    ):
        assert peak_memory(*command) < large["w"].nbytes / 4, command
    assert torch.equal(tiepoint.open(folder).load("b").model["w"], large["w"].T)
