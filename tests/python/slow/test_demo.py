"""`./dev demo MODEL_FOLDER` on published weights."""

import shutil
import subprocess
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import load_file

ROOT = Path(__file__).resolve().parents[3]


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert actual[name].dtype == tensor.dtype, name
        assert torch.equal(actual[name], tensor), name


@pytest.mark.parametrize(
    ("repository", "loader"),
    [
        ("openai-community/gpt2", transformers.AutoModelForCausalLM),
        ("FacebookAI/roberta-base", transformers.AutoModelForMaskedLM),
    ],
)
def test_the_committed_folder_is_the_original_model(repository, loader):
    original = Path(
        snapshot_download(repository, allow_patterns=["config.json", "model.safetensors"])
    )
    subprocess.run([ROOT / "dev", "demo", original], check=True, timeout=1500)
    committed = ROOT / "out" / "demo" / original.name
    try:
        assert_same(
            load_file(committed / "model.safetensors"), load_file(original / "model.safetensors")
        )
        model, report = loader.from_pretrained(committed, output_loading_info=True)
        assert not report["missing_keys"]
        assert_same(model.state_dict(), loader.from_pretrained(original).state_dict())
    finally:
        shutil.rmtree(committed)
