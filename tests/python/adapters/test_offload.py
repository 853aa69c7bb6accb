"""Loading with a device_map, through accelerate."""

import json

import accelerate
import pytest
import torch

import tiepoint
from checks import assert_same, weights
from models import logits, tiny

DEVICE_MAP = {
    "transformer.wte": "cpu",
    "transformer.wpe": "disk",
    "transformer.h.0": "cpu",
    "transformer.h.1": "disk",
    "transformer.ln_f": "disk",
    "lm_head": "cpu",
}


def empty(family, **options):
    with accelerate.init_empty_weights():
        return tiny(family, **options)


@pytest.mark.parametrize(
    "changes",
    [{}, {"lm_head": "disk"}, {"transformer.wte": "disk"}, dict.fromkeys(DEVICE_MAP, "disk")],
    ids=["tie in memory", "head on disk", "embedding on disk", "all on disk"],
)
def test_a_base_checkpoint_loads_into_an_offloaded_model_with_a_head(ckpt, tmp_path, changes):
    ckpt.save("base", tiny("gpt2", 0, "GPT2Model"))
    full = tiny("gpt2", seed=1)
    ckpt.load("base", full)

    model, offload = empty("gpt2"), tmp_path / "not" / "there"
    loaded = ckpt.load("base", model, device_map=DEVICE_MAP | changes, offload_folder=offload)
    assert (loaded.missing, loaded.unexpected) == ([], [])
    index = json.loads((offload / "index.json").read_text())
    assert (
        "transformer.h.1.attn.c_attn.weight" in index and index.keys() <= full.state_dict().keys()
    )
    assert {path.name for path in offload.iterdir()} == {"index.json", *(n + ".dat" for n in index)}
    assert model.transformer.h[1].attn.c_attn.weight.is_meta
    ckpt.delete("base")
    for _ in range(2):
        assert_same(logits(model), logits(full))


def test_a_new_head_on_disk_keeps_its_value_and_weights_can_be_cast(ckpt, tmp_path):
    def classifier():
        return tiny("gpt2", 1, "GPT2ForSequenceClassification", pad_token_id=1).bfloat16()

    ckpt.save("base", tiny("gpt2", 0, "GPT2Model"))
    full, model = classifier(), classifier()
    ckpt.load("base", full, strict=False, cast=True)
    options = {"device_map": "disk", "offload_folder": tmp_path / "offload"}
    assert ckpt.load("base", model, strict=False, cast=True, **options).missing == ["score.weight"]
    assert_same(logits(model), logits(full))


@pytest.mark.parametrize("second_map", ["cpu", DEVICE_MAP])
def test_weights_that_were_offloaded_from_memory_do_not_come_back(ckpt, tmp_path, second_map):
    for seed in (0, 1):
        ckpt.save(f"seed-{seed}", tiny("gpt2", seed))
    model = tiny("gpt2", 2)
    ckpt.load("seed-0", model, device_map=DEVICE_MAP, offload_folder=tmp_path / "first")
    ckpt.load("seed-1", model, device_map=second_map, offload_folder=tmp_path / "second")
    assert_same(logits(model), logits(tiny("gpt2", 1)))


def test_loading_again_replaces_the_offloaded_weights_and_a_refusal_does_not(ckpt, tmp_path):
    for seed in (0, 1):
        ckpt.save(f"seed-{seed}", tiny("gpt2", seed))
    ckpt.save("wider", tiny("gpt2", n_inner=8))
    model, options = empty("gpt2"), {"device_map": DEVICE_MAP, "offload_folder": tmp_path / "o"}
    ckpt.load("seed-0", model, **options)
    with pytest.raises(tiepoint.UsageError, match="offloaded.*device_map"):
        ckpt.load("seed-1", model)
    with pytest.raises(tiepoint.LayoutError, match="c_fc"):
        ckpt.load("wider", model, **options)
    with pytest.raises(tiepoint.LayoutError, match="meta device"):
        ckpt.save("offloaded", model)
    assert_same(logits(model), logits(tiny("gpt2", 0)))
    ckpt.load("seed-1", model, **options)
    assert_same(logits(model), logits(tiny("gpt2", 1)))


def test_what_stays_on_meta_is_reported_and_can_be_set_afterwards(ckpt, folder, tmp_path):
    original = tiny("llama")
    ckpt.save("a", original)
    with torch.device("meta"):
        model = tiny("llama")
    places = {"model.embed_tokens": "cpu", "model.layers": "disk", "lm_head": "cpu"}
    places |= {"model.norm": "cpu", "model.rotary_emb": "cpu"}
    with pytest.warns(tiepoint.CheckpointWarning, match="inv_freq"):
        loaded = tiepoint.open(folder).load("a", model, device_map=places, offload_folder=tmp_path)
    assert "model.rotary_emb.inv_freq" in loaded.missing
    model.model.rotary_emb = original.model.rotary_emb
    assert_same(logits(model), logits(original))


def test_a_tie_that_init_empty_weights_broke_is_mended(ckpt):
    ckpt.save("base", tiny("gpt2", 0, "GPT2Model"))
    model = empty("gpt2")
    model.lm_head.weight = torch.nn.Parameter(model.transformer.wte.weight)
    assert ckpt.load("base", model).missing == []
    assert model.lm_head.weight is model.transformer.wte.weight
    assert_same(weights(model.transformer), weights(tiny("gpt2", 0, "GPT2Model")))


def test_an_automatic_device_map(ckpt):
    ckpt.save("a", tiny("llama"))
    model = empty("llama")
    ckpt.load("a", model, device_map="auto")
    assert_same(weights(model), weights(tiny("llama")))


def test_a_device_map_that_cannot_work_is_refused_before_anything_is_read(ckpt, tmp_path):
    ckpt.save("a", tiny("gpt2"))
    model = empty("gpt2")
    for options, cause in (
        ({"device_map": DEVICE_MAP}, "offload_folder="),
        ({"offload_folder": tmp_path}, "needs a device_map"),
        ({"device_map": {"lm_head": "cpu"}}, "does not fit"),
        ({"device_map": "nowhere"}, "does not fit"),
    ):
        with pytest.raises(tiepoint.UsageError, match=cause):
            ckpt.load("a", model, **options)
    (tmp_path / "file").touch()
    with pytest.raises(tiepoint.StorageError, match="offload folder"):
        ckpt.load("a", model, device_map=DEVICE_MAP, offload_folder=tmp_path / "file" / "sub")
    assert all(parameter.is_meta for parameter in model.parameters())


def test_a_users_index_and_links_in_the_offload_folder_are_kept(ckpt, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    ckpt.save("a", tiny("gpt2"))
    offload = tmp_path / "offload"
    offload.mkdir()
    (offload / "index.json").write_text('{"pages": 3}')
    (tmp_path / "mine").write_text("mine")
    (offload / "transformer.wpe.weight.dat").symlink_to(tmp_path / "mine")
    with pytest.warns(tiepoint.CheckpointWarning, match="replaced"):
        ckpt.load("a", empty("gpt2"), device_map=DEVICE_MAP, offload_folder="~/offload")
    ckpt.load("a", empty("gpt2"), device_map=DEVICE_MAP, offload_folder=offload)
    assert (offload / "index.json.replaced").read_text() == '{"pages": 3}'
    assert (offload / "transformer.wpe.weight.dat.replaced").read_text() == "mine"
