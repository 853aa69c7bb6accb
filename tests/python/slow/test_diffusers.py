"""Import and export beside diffusers' own saving and loading."""

import diffusers
import peft
import pytest
import torch
from safetensors.torch import load_file

import tiepoint
from checks import assert_same
from programs import IN_PYTHON, differences, run

FILE = "diffusion_pytorch_model.safetensors"


def wan():
    """It keeps its norms and its time embedding in float32."""
    torch.manual_seed(0)
    return diffusers.WanTransformer3DModel(
        patch_size=(1, 2, 2), num_attention_heads=2, attention_head_dim=12, in_channels=4,
        out_channels=4, text_dim=8, freq_dim=8, ffn_dim=8, num_layers=1, rope_max_seq_len=8,
    )  # fmt: skip


def scale_from(folder):
    model = wan()
    model.load_lora_adapter(
        folder, prefix=None, adapter_name="a", weight_name="pytorch_lora_weights.safetensors"
    )
    return model.blocks[0].attn1.to_q.scaling["a"]


@pytest.mark.parametrize("inside", ["", "pytorch_lora_weights.safetensors"])
def test_a_lora_keeps_its_alpha(inside, folder, tmp_path):
    model = wan()
    model.add_adapter(peft.LoraConfig(r=2, lora_alpha=16, target_modules=["to_q"]))
    model.save_lora_adapter(tmp_path / "in")
    run("import", tmp_path / "in" / inside, folder / "a")
    run("export", folder / "a", tmp_path / "out", "--max-file-size=1")
    for place in (tmp_path / "in", folder / "a", tmp_path / "out"):
        assert scale_from(place) == 8
    assert not differences(tmp_path / "in", tmp_path / "out")


def test_a_cast_keeps_what_the_class_keeps_in_float32(ckpt, folder, tmp_path):
    model = wan()
    model.save_pretrained(tmp_path / "in/transformer")
    cast = type(model).from_pretrained(tmp_path / "in/transformer", torch_dtype=torch.bfloat16)
    cast.save_pretrained(tmp_path / "stock")
    written = load_file(tmp_path / "stock" / FILE)
    assert {tensor.dtype for tensor in written.values()} == {torch.bfloat16, torch.float32}

    run("export", ckpt.save("saved", model).path, tmp_path / "saved", "--dtype=bf16")
    assert_same(load_file(tmp_path / "saved/model.safetensors"), written)
    run("import", tmp_path / "in", folder / "a")
    run("export", folder / "a", tmp_path / "out", "--dtype=bf16", program=IN_PYTHON)
    assert_same(load_file(tmp_path / "out/transformer" / FILE), written)
    loaded = tiepoint.open(folder).load("a", part="transformer", dtype=torch.bfloat16)
    assert_same(loaded.model, written)
