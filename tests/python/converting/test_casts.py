"""A cast keeps what from_pretrained(dtype=) keeps in float32, and leaves quantization scales."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import tiepoint
from checks import assert_same, weights
from models import tiny
from programs import IN_PYTHON, NATIVE, refused, run
from tiepoint._load import casting
from tiepoint._load.source import Source

DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16}


def deepseek():
    """Its router's biases must stay in float32, and its experts are published apart."""
    config = transformers.DeepseekV3Config(
        vocab_size=37, hidden_size=16, intermediate_size=16, moe_intermediate_size=8,
        num_hidden_layers=1, first_k_dense_replace=0, num_attention_heads=2, num_key_value_heads=2,
        n_routed_experts=16, n_group=2, topk_group=1, num_experts_per_tok=2, q_lora_rank=8,
        kv_lora_rank=8, qk_rope_head_dim=4, qk_nope_head_dim=4, v_head_dim=4,
    )  # fmt: skip
    model = transformers.DeepseekV3ForCausalLM(config)
    model.model.layers[0].mlp.gate.e_score_correction_bias += torch.linspace(6.97, 7.03, 16)
    return model


def hunyuan():
    """It makes its router in float32, and declares nothing."""
    config = transformers.HunYuanMoEV1Config(
        vocab_size=37, hidden_size=16, intermediate_size=16, num_hidden_layers=1, head_dim=8,
        num_attention_heads=2, num_key_value_heads=2, num_experts=2,
    )  # fmt: skip
    model = transformers.HunYuanMoEV1ForCausalLM(config)
    assert not model._keep_in_fp32_modules_strict
    return model


MODELS = {"deepseek": deepseek, "hunyuan": hunyuan, "t5": lambda: tiny("t5")}


def exported(checkpoint, out, *options, program=("tiepoint",)):
    run("export", checkpoint, out, *options, program=program)
    tensors = load_file(out / "model.safetensors")
    shutil.rmtree(out)
    return tensors


def by_stock(model, folder, dtype):
    """What stock holds and writes after a cast."""
    cast = type(model).from_pretrained(folder, dtype=dtype)
    cast.save_pretrained(out := folder.with_name(f"stock-{dtype}"))
    return weights(cast), load_file(out / "model.safetensors")


@pytest.mark.parametrize("family", MODELS)
def test_a_save_records_what_its_class_keeps_in_float32(family, ckpt, folder, tmp_path):
    model = MODELS[family]()
    model.save_pretrained(tmp_path / "in")
    ckpt.save("a", model)
    for name, dtype in DTYPES.items():
        in_memory, written = by_stock(model, tmp_path / "in", dtype)
        is_mixed = family != "t5" or name == "f16"
        assert (torch.float32 in {tensor.dtype for tensor in written.values()}) == is_mixed
        assert_same(exported(folder / "a", tmp_path / "out", "--dtype", name), written)
        assert_same(tiepoint.open(folder).load("a", dtype=dtype).model, in_memory)


@pytest.mark.parametrize("family", MODELS)
def test_the_class_is_asked_about_an_import(family, folder, tmp_path):
    model = MODELS[family]()
    model.save_pretrained(tmp_path / "in")
    run("import", tmp_path / "in", folder / "a")
    for dtype in DTYPES.values():
        written = by_stock(model, tmp_path / "in", dtype)[1]
        assert_same(tiepoint.open(folder).load("a", dtype=dtype).model, written)


def test_the_package_exports_what_recorded_nothing_and_the_program_alone_refuses(
    ckpt, folder, tmp_path
):
    model, out = deepseek(), tmp_path / "out"
    model.save_pretrained(tmp_path / "in")
    written = by_stock(model, tmp_path / "in", torch.bfloat16)[1]
    assert len(written["model.layers.0.mlp.gate.e_score_correction_bias"].unique()) == 16
    # Like a checkpoint of release 1, it has the names in memory and no record.
    ckpt.save("a", model.state_dict(), files={"config.json": tmp_path / "in/config.json"})
    assert_same(exported(folder / "a", out, "--dtype=bf16", program=IN_PYTHON), written)

    run("import", tmp_path / "in", folder / "b")
    assert "--keep-float32" in refused("export", folder / "b", out, "--dtype=bf16", program=NATIVE)
    assert "'*.typo'" in refused(
        "export", folder / "b", out, "--dtype=bf16", "--keep-float32=*.typo"
    )
    assert not out.exists()
    kept = [f"--keep-float32={name}" for name, one in written.items() if one.dtype == torch.float32]
    assert_same(exported(folder / "b", out, "--dtype=bf16", *kept, program=NATIVE), written)
    blind = exported(folder / "b", out, "--dtype=bf16", "--keep-float32=none", program=NATIVE)
    assert {tensor.dtype for tensor in blind.values()} == {torch.bfloat16}
    # What was published in that dtype has made its choice.
    run("import", tmp_path / "stock-torch.bfloat16", folder / "c")
    assert_same(exported(folder / "c", out, "--dtype=bf16"), written)


def test_a_class_that_no_library_has_is_not_cast_blindly(ckpt, folder):
    config = json.dumps({"architectures": ["Unheard"], "auto_map": {"AutoModel": "code.Unheard"}})
    ckpt.save("a", {"w": torch.ones(2)}, files={"config.json": config.encode()})
    reader = tiepoint.open(folder)
    assert not casting.ask_classes(Source(reader.checkpoint("a"), None), [""], "bfloat16")
    with pytest.raises(tiepoint.UsageError, match="no installed library knows"):
        reader.load("a", dtype=torch.bfloat16)
    assert reader.load("a", dtype=torch.float64).model["w"].dtype == torch.float64


# Each library's packed tensors, and the floating-point ones that go with them.
QUANTIZED = {
    "fp8": ({"l.weight": torch.float8_e4m3fn}, ["l.weight_scale_inv", "attn.k_scale"]),
    "experts": ({"l.down_proj": torch.float8_e4m3fn}, ["l.down_proj_scale_inv"]),
    "gptq": ({"l.qweight": torch.int32, "l.qzeros": torch.int32}, ["l.scales"]),
    "int8": ({"l.weight": torch.int8}, ["l.SCB"]),
    "nf4": ({"l.weight": torch.uint8}, ["l.weight.absmax", "l.weight.quant_map"]),
    "nf4 in floats": (
        {"l.weight.quant_state.bitsandbytes__nf4": torch.uint8},
        ["l.weight", "l.weight.absmax", "l.weight.nested_quant_map"],
    ),
    "compressed": ({"l.weight_packed": torch.int32}, ["l.weight_scale", "l.weight_global_scale"]),
    "aqlm": ({"l.codes": torch.int16}, ["l.codebooks", "l.scales"]),
    "torchao": ({"l.weight.qdata": torch.int8}, ["l.weight.scale", "l.weight.zero_point"]),
    "no module": ({"weight": torch.float8_e5m2}, ["weight_scale"]),
    "indices": ({"l.position_index": torch.int64, "l.mask": torch.bool}, []),
}  # fmt: skip


@pytest.mark.parametrize("scheme", QUANTIZED)
def test_quantization_scales_are_never_cast(scheme, folder, tmp_path):
    packed, scales = QUANTIZED[scheme]
    kept = {name: torch.ones(2, 2).to(dtype) for name, dtype in packed.items()}
    kept |= {name: torch.rand(2, 2) for name in scales}
    others = {name: torch.rand(2, 2) for name in ("l.bias", "norm.weight", "embed.table")}
    if not scales:
        others["l.layer_scale"] = torch.rand(2)
    save_file(kept | others, tmp_path / "in.safetensors")
    run("import", tmp_path / "in.safetensors", folder / "a")
    expected = kept | {name: tensor.bfloat16() for name, tensor in others.items()}
    assert_same(exported(folder / "a", tmp_path / "out", "--dtype=bf16"), expected)
    assert_same(tiepoint.open(folder).load("a", dtype=torch.bfloat16).model, expected)
