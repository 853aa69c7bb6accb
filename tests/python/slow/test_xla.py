"""PyTorch/XLA on its CPU device. Moving a module there copies each parameter, which breaks ties."""

import json

import pytest
import torch
import torch_xla

import tiepoint
import training
from checks import assert_same, numbered, on_disk, weights
from manual import FRAMEWORKS, run_examples
from models import Tied, from_pretrained, tiny, tokens, train
from tiepoint.transformers import Trainer

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@pytest.fixture(scope="module")
def device():
    return torch_xla.device()


def moved(device, seed=0):
    model = tiny("llama", seed).to(device)
    assert model.lm_head.weight is not model.model.embed_tokens.weight
    return model


def steps(model, optimizer, numbers):
    for number in numbers:
        batch = tokens(number).to(torch_xla.device())
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        torch_xla.sync()


@pytest.mark.parametrize("method", ["save", "save_async"])
def test_a_tie_that_the_move_broke_loses_neither_value(ckpt, device, method):
    model = moved(device)
    with torch.no_grad():
        model.lm_head.weight.add_(1)
    expected = weights(model)
    with pytest.warns(tiepoint.CheckpointWarning, match=r"turns tying off; call tie_weights\(\)"):
        getattr(ckpt, method)("a", model)
    with torch.no_grad():
        model.lm_head.weight.zero_()
    info = ckpt.latest()
    assert_same(on_disk(info), expected)
    assert not json.loads(ckpt.read_file(info, "config.json"))["tie_word_embeddings"]
    assert_same(weights(from_pretrained(type(model), info.path)), expected)


def test_a_broken_tie_of_equal_values_stays_tied_in_the_config(ckpt, device):
    with pytest.warns(tiepoint.CheckpointWarning, match=r"both are saved; call tie_weights\(\)"):
        info = ckpt.save("a", moved(device))
    assert {EMBEDDING, HEAD} <= set(on_disk(info))
    assert json.loads(ckpt.read_file(info, "config.json"))["tie_word_embeddings"]


def test_a_tie_that_was_mended_is_stored_once(ckpt, device):
    model = moved(device)
    model.tie_weights()
    info = ckpt.save("a", model)
    assert info.ties == [[EMBEDDING, HEAD]] and HEAD not in on_disk(info)
    assert_same(weights(from_pretrained(type(model), info.path)), weights(tiny("llama")))


def test_a_load_fills_both_sides_of_a_broken_tie_and_warns(ckpt, device):
    ckpt.save("a", tiny("llama"))
    model = moved(device, seed=1)
    with pytest.warns(tiepoint.CheckpointWarning, match="pass retie=True"):
        ckpt.load("a", model)
    assert model.lm_head.weight is not model.model.embed_tokens.weight
    assert_same(weights(model), weights(tiny("llama")))


def test_retie_makes_one_parameter_that_trains_as_one(ckpt, device):
    saved = Tied()
    saved_optimizer = torch.optim.SGD(saved.parameters(), lr=0.1, momentum=0.9)
    train(saved, saved_optimizer, range(2))
    ckpt.save("a", saved, optimizer=saved_optimizer)
    model = Tied(1).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    assert model.head.weight is not model.embed.weight
    ckpt.load("a", model, optimizer=optimizer, retie=True)
    assert model.head.weight is model.embed.weight and model.head.weight.device == device
    assert_same(weights(model), weights(saved))

    steps(model, optimizer, [2])
    saved(tokens(2)).square().mean().backward()
    saved_optimizer.step()
    torch.testing.assert_close(weights(model), weights(saved))


@pytest.mark.parametrize("method", ["save", "save_async"])
def test_training_goes_on_as_if_never_stopped(ckpt, device, method):
    def start(seed):
        model = Tied(seed).to(device)
        model.head.weight = model.embed.weight
        return model, torch.optim.AdamW(model.parameters(), lr=0.01)

    model, optimizer = start(0)
    steps(model, optimizer, range(2))
    getattr(ckpt, method)("a", model, optimizer=optimizer)
    steps(model, optimizer, range(2, 4))
    resumed, fresh = start(1)
    ckpt.load("a", resumed, optimizer=fresh)
    torch_xla.sync()
    steps(resumed, fresh, range(2, 4))
    assert_same(weights(resumed), weights(model))


@pytest.mark.parametrize("dtype", [torch.int32, torch.bfloat16])
def test_a_tensor_of_many_transfers_and_pending_work(ckpt, device, dtype):
    whole = numbered(3000, 1500, dtype=dtype)
    ckpt.save("a", {"w": whole.to(device) * 2})
    assert_same(on_disk(ckpt.latest()), {"w": whole * 2})
    tensor = torch.zeros_like(whole).to(device)
    ckpt.load("a", {"w": tensor})
    assert_same(tensor, whole * 2)


def test_the_trainer_resumes_on_the_device(tmp_path, device):
    def trained(folder, seed, resume=None):
        arguments = training.arguments(folder, use_cpu=False, max_steps=4, optim="adamw_torch")
        trainer = Trainer(tiny("llama", seed), arguments, train_dataset=training.examples())
        trainer.train(resume)
        assert next(trainer.model.parameters()).device == device
        trainer.save_model()
        return weights(trainer.model)

    final = trained(tmp_path / "a", 0)
    assert_same(trained(tmp_path / "b", 1, tmp_path / "a" / "checkpoint-2"), final)
    assert_same(weights(from_pretrained(type(tiny("llama")), tmp_path / "b")), final)


def test_the_manuals_example():
    assert run_examples(FRAMEWORKS, "PyTorch/XLA", model=tiny("llama"))
