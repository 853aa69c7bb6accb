"""dtype= casts a model's files as an export would, and a resume gets the originals."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import published
import tiepoint
from checks import assert_same, numbered, on_disk, weights
from models import tiny, tokens
from ranks import command, on_threads


def stepped(model):
    optimizer = torch.optim.AdamW(model.parameters())
    model(tokens(0), labels=tokens(0)).loss.backward()
    optimizer.step()
    return optimizer


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
@pytest.mark.parametrize("call", ["save", "overlap"])
def test_the_files_are_an_exports_and_the_originals_come_back(ckpt, tmp_path, kind, call):
    model, fresh = (tiny(kind, seed=seed, tie_word_embeddings=True) for seed in (0, 1))
    optimizer = stepped(model)
    if call == "save":
        info = ckpt.save("a", model, optimizer=optimizer, dtype=torch.bfloat16)
    else:
        info = ckpt.save_async("a", model, optimizer=optimizer, dtype="bf16", overlap=True).result()
    plain = ckpt.save("plain", model, optimizer=optimizer)
    out = tmp_path / "out"
    command(sys.executable, "-m", "tiepoint", "export", plain.path, out, "--dtype", "bf16")
    assert_same(on_disk(info), published.in_folder(out))
    assert Path(info.path, "config.json").read_text() == (out / "config.json").read_text()
    assert info.ties == plain.ties

    ckpt.load("a", fresh, optimizer=torch.optim.AdamW(fresh.parameters()))
    assert_same(weights(fresh), weights(model))
    whole = ckpt.load("a")
    assert_same(whole.model, weights(model))
    assert whole.model["lm_head.weight"] is whole.model["model.embed_tokens.weight"]
    assert whole.unexpected == []
    narrow = tiny(kind, seed=1, tie_word_embeddings=True).bfloat16()
    ckpt.load("a", narrow)
    assert_same(weights(narrow), weights(model.bfloat16()))


def test_without_training_state_only_the_cast_is_kept(ckpt):
    model = {"w": numbered(3) / 3, "n": torch.arange(2), "a": np.ones(2) / 3}
    info = ckpt.save("a", model, dtype=np.float16)
    cast = {"w": model["w"].half(), "n": model["n"], "a": torch.tensor(model["a"]).half()}
    assert_same(ckpt.load("a").model, cast)
    assert not list(Path(info.path).glob("state/*.safetensors"))
    assert_same(
        ckpt.load(ckpt.save("b", model, dtype="float16", extra={"n": 1})).model["w"], model["w"]
    )
    with pytest.raises(tiepoint.UsageError, match="dtype must be float16"):
        ckpt.save("c", model, dtype=torch.int8)


def test_one_ranks_extra_keeps_the_originals_of_all(folder):
    whole = numbered(4) / 3

    def save(ckpt):
        half = {"w": tiepoint.Shard(whole.chunk(2)[ckpt.rank], [4], [2 * ckpt.rank])}
        ckpt.save("a", half, extra=None if ckpt.rank else {"n": 1}, dtype="bfloat16")

    on_threads(folder, 2, save)
    assert_same(tiepoint.open(folder).load("a").model, {"w": whole})


def test_it_goes_by_the_names_after_a_rename(folder):
    stages = [torch.tensor([1001, 1003]), numbered(2) / 3]

    def save(ckpt):
        rename = {"w": f"stage{ckpt.rank}"}
        return ckpt.save("a", {"w": stages[ckpt.rank]}, rename=rename, extra={"n": 1}, dtype="bf16")

    cast = {"stage0": stages[0], "stage1": stages[1].bfloat16()}
    assert_same(on_disk(on_threads(folder, 2, save)[0]), cast)
    for expected in (stages[1], cast["stage1"]):
        given = {"w": torch.zeros_like(expected)}
        tiepoint.open(folder).load("a", given, rename={"stage1": "w"}, strict=False)
        assert_same(given["w"], expected)


def test_a_name_that_the_model_lacks_is_still_unexpected(ckpt):
    ckpt.save("a", {"w": numbered(2), "v": numbered(2)}, extra={"n": 1}, dtype="bfloat16")
    with pytest.raises(tiepoint.LayoutError, match="'v', which no rank wants"):
        ckpt.load("a", {"w": torch.zeros(2)})


def test_scales_stay_as_they_are(ckpt):
    packed = numbered(2, 2).to(torch.float8_e4m3fn)
    model = {"a.weight": packed, "a.weight_scale": numbered(1) / 3, "b.weight": numbered(2)}
    stored = on_disk(ckpt.save("a", model, dtype="bfloat16"))
    assert_same(stored, model | {"b.weight": model["b.weight"].bfloat16()})


def without_prefix(state_dict):
    return {name.removeprefix("own."): tensor for name, tensor in state_dict.items()}


@pytest.mark.parametrize("declared_by", ["the model", "the config"])
def test_what_the_class_keeps_in_float32_stays(ckpt, declared_by):
    model = published.small("deepseek_v3")
    if declared_by == "the model":
        info = ckpt.save("a", model, dtype="bfloat16")
    else:
        own = {f"own.{name}": tensor for name, tensor in weights(model).items()}
        info = ckpt.save("a", own, dtype="bfloat16", names=without_prefix, config=model.config)
    wide = [name for name, tensor in on_disk(info).items() if tensor.dtype == torch.float32]
    assert wide and all(".mlp.gate." in name for name in wide)
    assert json.loads(Path(info.path, "config.json").read_text())["dtype"] == "bfloat16"
