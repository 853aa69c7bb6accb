"""tiepoint.open: one process that follows a run."""

import concurrent.futures

import pytest
import torch

import tiepoint
from checks import assert_same, numbered, weights
from models import Tied


def test_a_reader_follows_a_run_that_does_not_exist_yet(target):
    run = tiepoint.open(target)
    assert (run.list(), run.latest()) == ([], None)
    with pytest.raises(tiepoint.TimeoutError, match="no new checkpoint"):
        run.wait(timeout=0.02)
    with concurrent.futures.ThreadPoolExecutor(1) as pool, tiepoint.Checkpointer(target) as ckpt:
        waiting = pool.submit(run.wait, timeout=60)
        first = ckpt.save("a", {"w": numbered(1)})
        assert waiting.result() == first
        waiting = pool.submit(run.wait, after=first, timeout=60)
        second = ckpt.save("b", {"w": numbered(2)})
        assert waiting.result() == second
        third = ckpt.save("c", {"w": numbered(3)})
    assert (run.wait(after=first), run.wait()) == (second, third)
    assert_same(run.load(second).model, {"w": numbered(2)})


def test_opening_a_run_creates_nothing(folder):
    assert tiepoint.open(folder).latest() is None
    assert not folder.exists()


@pytest.fixture
def run(target):
    with tiepoint.Checkpointer(target) as ckpt:
        ema = weights(Tied(1)) | {"count": torch.tensor(3)}
        ckpt.save("a", Tied(), parts={"ema": ema}, extra={"t": numbered(2), "epoch": 1})
    return tiepoint.open(target)


def test_part_only_and_dtype_choose_what_is_returned(run):
    assert_same(run.load().extra, {"t": numbered(2), "epoch": 1})
    loaded = run.load(part="ema", only=["up.*", "count"], dtype=torch.bfloat16)
    up = weights(Tied(1).up.bfloat16())
    expected = {"up.weight": up["weight"], "up.bias": up["bias"], "count": torch.tensor(3)}
    assert_same(loaded.model, expected)
    assert (loaded.unexpected, loaded.extra) == ([], {"epoch": 1})
    assert_same(run.load(only="head.weight").model, {"head.weight": Tied().head.weight})
    with pytest.raises(tiepoint.NotFoundError, match="no part 'critic'"):
        run.load(part="critic")
    with pytest.raises(tiepoint.NotFoundError, match="only= matches none"):
        run.load(only="typo")
    with pytest.raises(tiepoint.UsageError, match="dtype"):
        run.load(dtype=torch.int8)


def test_a_reader_fills_a_model_under_the_same_rules(run):
    model = Tied(2)
    run.load("a", model, only="up.*")
    assert_same([model.up.weight, model.down.weight], [Tied().up.weight, Tied(2).down.weight])
    with pytest.raises(tiepoint.NotFoundError, match="only= matches none"):
        run.load("a", model, only="typo")
    with pytest.raises(tiepoint.LayoutError, match="count"):
        run.load("a", model, part="ema")
    assert run.load("a", model, part="ema", strict=False).unexpected == ["ema/count"]
    assert_same(weights(model), weights(Tied(1)))


def test_it_fills_several_parts_in_one_load(folder):
    saved = {name: {"w": numbered(2) + offset} for offset, name in enumerate(("", "ema", "critic"))}
    filled = {name: {"w": torch.zeros_like(saved[name]["w"])} for name in saved}
    with tiepoint.Checkpointer(folder) as ckpt:
        ckpt.save("a", saved[""], parts={"ema": saved["ema"], "critic": saved["critic"]})
    parts = {"ema": filled["ema"], "critic": filled["critic"]}
    tiepoint.open(folder).load("a", filled[""], parts=parts)
    assert_same(filled, saved)
