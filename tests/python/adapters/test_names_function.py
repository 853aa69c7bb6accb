"""names=FUNCTION: the files hold what the function makes, and loads give back what was saved."""

import json
import os
import random
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import published
import random_moves
import tiepoint
from checks import assert_same, numbered, on_disk, weights
from manual import ROOT
from models import from_pretrained, logits, tiny
from ranks import command, on_threads

CASES = int(os.environ.get("TIEPOINT_TEST_MOVES", "120"))


def zeros_like(state_dict):
    return {name: torch.zeros_like(tensor) for name, tensor in state_dict.items()}


@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_random_moves_of_random_shards_are_stored_as_pytorch_makes_them(folder, world_size):
    cases = []
    for seed in range(world_size, CASES, 3):
        draw = random.Random(seed)
        saved = random_moves.tensors(draw)
        loaded = zeros_like(saved)
        sides = [random_moves.dealt(draw, side, world_size) for side in (saved, loaded)]
        cases.append((str(seed), random_moves.function(seed, random.Random), saved, loaded, sides))

    def save_and_load(ckpt):
        for name, function, _, _, (given, wanted) in cases:
            ckpt.save(name, given[ckpt.rank], names=function)
            ckpt.load(name, wanted[ckpt.rank])

    on_threads(folder, world_size, save_and_load)
    run = tiepoint.open(folder)
    for info, (name, function, saved, loaded, _) in zip(run.list(), cases, strict=True):
        assert_same(on_disk(info), function(saved), name)
        assert_same(dict(run.weights(name)), function(saved), name)
        assert_same(loaded, saved, name)
        # These are converted in Python, as a GPU's memory is copied there.
        for wider in (lambda t: t.double(), lambda t: np.zeros(t.shape)):
            found = run.load(name, {n: wider(t * 0) for n, t in saved.items()}, cast=True).model
            assert {n: t.tolist() for n, t in found.items()} == {
                n: t.tolist() for n, t in saved.items()
            }


def trimmed(state_dict):
    return {"embed.weight": state_dict["table"][:5]}


def test_what_is_dropped_is_written_once_and_only_in_state(ckpt, folder, tmp_path):
    model = {"table": numbered(8, 3), "counts": numbered(4)}
    info = ckpt.save("a", model, names=trimmed)
    aside = load_file(Path(info.path, "state/unpublished.safetensors"))
    assert sorted(tensor.numel() for tensor in aside.values()) == [4, 9]
    assert ckpt.latest(with_state=True) is None
    assert_same(ckpt.load("a").model, model)
    command("tiepoint", "export", info.path, tmp_path / "out")
    assert_same(published.in_folder(tmp_path / "out"), trimmed(model))
    command("tiepoint", "diff", info.path, tmp_path / "out")
    command("tiepoint", "diff", info.path, ckpt.save("b", model).path)
    tiepoint.copy(info.path, tmp_path / "copies")
    assert_same(tiepoint.open(tmp_path / "copies").load("a").model, model)


def test_a_dropped_parameter_still_counts_for_divergence(ckpt):
    ckpt.save("a", {"table": numbered(8, 3), "router": numbered(2)}, names=trimmed)
    with pytest.warns(tiepoint.CheckpointWarning, match="'router'"):
        ckpt.save("b", {"table": numbered(8, 3), "router": numbered(2) * np.nan}, names=trimmed)
        assert ckpt.latest().name == "a"


@pytest.mark.parametrize(
    "function",
    [
        lambda s: {"embed": s["table"]},
        lambda s: {"lm_head": s["head"]},
        lambda s: {"embed": s["table"], "lm_head": s["head"]},
        lambda s: {"embed": s["table"][:5]},
        lambda s: {"lm_head": s["head"].T[:, :5]},
        lambda s: {"table": s["table"][:5].T, "head": s["head"][:5].T},
    ],
)
@pytest.mark.parametrize("spans_ranks", [False, True])
def test_a_tie_survives_being_dropped_or_cut(folder, function, spans_ranks):
    table = numbered(8, 3)
    model = {"table": table, "head": table}

    def save(ckpt):
        if not spans_ranks:
            return ckpt.save("a", model, names=function)
        name = list(model)[ckpt.rank]
        return ckpt.save("a", {name: table.clone()}, names=function, ties=[list(model)])

    info = on_threads(folder, 2, save)[0]
    assert_same(on_disk(info), function(model))
    assert [set(tie) for tie in info.ties] == [set(model)]
    run = tiepoint.open(folder)
    assert_same(dict(run.weights()), function(model))
    found, empty = run.load("a").model, torch.zeros(8, 3)
    assert found["table"] is found["head"]
    run.load("a", {"table": empty, "head": empty})
    assert_same([found["table"], empty], [table, table])


def test_tied_tensors_that_differ_between_ranks_are_refused(folder):
    def save(ckpt):
        given = {["table", "head"][ckpt.rank]: numbered(8, 3) + ckpt.rank}
        with pytest.raises(tiepoint.MismatchError):
            ckpt.save("a", given, names=trimmed, ties=[["table", "head"]])

    on_threads(folder, 2, save)


def assigned(state_dict):
    made = torch.zeros(4, 6)
    made[:] = state_dict["w"]
    return {"w": made}


def rebound(state_dict):
    state_dict["w"].data = state_dict["w"].data.t()
    return state_dict


REFUSED = {
    "uses an assignment to .data on 'w'": rebound,
    "uses mul on 'w'": lambda s: {"w": s["w"] * 2},
    "uses add on 'w'": lambda s: {"w": 1 + s["w"].T[2]},
    "uses a cast to bfloat16 on 'w'": lambda s: {"w": s["w"].bfloat16()},
    "uses a cast to int32 on 'w'": lambda s: {"w": s["w"].view(torch.int32)},
    "uses a cast to int64 on 'w'": lambda s: {"w": torch.cat([s["w"][0], s["n"]])},
    "uses cat with other values on 'w'": lambda s: {"w": torch.cat([s["w"], torch.ones(1, 6)])},
    "uses index with other values": lambda s: {"w": s["w"][s["n"]]},
    "uses expand on 'n'": lambda s: {"n": s["n"].expand(2, 3)},
    "uses NumPy on 'w'": lambda s: {"w": np.asarray(s["w"])},
    "uses tolist on 'n'": lambda s: {"w": s["w"][s["n"].tolist()]},
    "uses copy_ on 'w'": assigned,
    "uses t_ on 'w'": lambda s: {"w": s["w"].t_()},
    "repeats elements of 'w'": lambda s: {"a": s["w"], "b": s["w"]},
    # As many elements as it was given.
    "repeats elements of 'n'": lambda s: {"n": s["n"][[0, 0, 1]]},
    "gives a Tensor for 'new'": lambda s: s | {"new": torch.ones(2)},
    "must return a state_dict, not None": lambda s: None,
    "must return a state_dict, not {}": lambda s: {},
    "failed with KeyError.'absent'": lambda s: s["absent"],
    "a name that is reserved": lambda s: {"tiepoint.unpublished/w": s["w"]},
    "a name from names= must be a string": lambda s: {0: s["w"]},
    "must cut them alike": lambda s: {"a": s["x"][:1], "b": s["y"]},
    "cannot join them": lambda s: {"a": torch.cat([s["x"], s["w"][0]])},
}


@pytest.mark.parametrize("cause", REFUSED)
def test_anything_but_a_move_is_refused_by_prepare_and_by_a_save(ckpt, cause):
    model = {"w": numbered(4, 6), "n": torch.arange(3), "x": (tied := numbered(2)), "y": tied}
    with pytest.raises(tiepoint.UsageError, match=cause):
        ckpt.prepare(model, names=REFUSED[cause])
    with torch.inference_mode(), pytest.raises(tiepoint.UsageError, match="names="):
        ckpt.save("a", model, names=REFUSED[cause])
    assert ckpt.list() == []


def stacked(state_dict):
    return {"layers": torch.stack([state_dict[f"layer{n}"] for n in range(len(state_dict))])}


def test_the_function_sees_all_ranks_and_is_traced_once(folder):
    calls = []

    def function(state_dict):
        calls.append(sorted(state_dict))
        return stacked(state_dict)

    def save(ckpt):
        own = {f"layer{ckpt.rank}": numbered(2) + ckpt.rank} if ckpt.rank < 2 else {}
        # Before the ranks have met, a missing name is no fault yet.
        ckpt.prepare(own, names=stacked)
        ckpt.save("a", own, names=function)
        ckpt.save_async("b", own, names=function).result()
        if ckpt.rank == 2:
            own["layer2"] = numbered(2) + 2
        return ckpt.save("c", own, names=function)

    info = on_threads(folder, 3, save)[0]
    assert sorted(map(len, calls)) == [2, 2, 3, 3, 3]
    assert_same(on_disk(info), {"layers": torch.stack([numbered(2) + n for n in range(3)])})


@pytest.mark.parametrize("call", ["save", "save_async"])
def test_one_ranks_fault_fails_all_and_the_job_goes_on(folder, call):
    def attempt(ckpt, *given, **named):
        result = getattr(ckpt, call)(*given, **named)
        return result if call == "save" else result.result()

    def save(ckpt):
        own = {f"layer{ckpt.rank}": numbered(2)}
        with pytest.raises(tiepoint.LayoutError, match="'bad' is a str"):
            attempt(ckpt, "a", own | ({"bad": "x"} if ckpt.rank else {}), names=stacked)
        with pytest.raises(tiepoint.MismatchError, match="agree on names= and dtype= on rank 0"):
            attempt(ckpt, "a", own, names="memory" if ckpt.rank else stacked)
        with pytest.raises(tiepoint.Error, match="uses neg"):
            attempt(ckpt, "a", own, names=(lambda s: {"a": -s["layer0"]}) if ckpt.rank else stacked)
        return attempt(ckpt, "a", own, names=stacked)

    assert list(on_disk(on_threads(folder, 2, save)[0])) == ["layers"]


def test_ranks_with_different_functions_are_refused(folder):
    def save(ckpt):
        module = torch.nn.Module()
        # A buffer's replicas may differ, so their bytes do not show it.
        module.register_buffer("w", numbered(2, 2))
        with pytest.raises(tiepoint.LayoutError, match="would store 'w' under different names"):
            ckpt.save("a", module, names=lambda s: {"w": s["w"].T if ckpt.rank else s["w"]})

    on_threads(folder, 2, save)


@pytest.mark.parametrize("order", ["ams", "sams"])
def test_a_snapshot_does_not_go_by_another_saves_model(folder, order):
    def train(ckpt):
        own = {f"layer{ckpt.rank}": numbered(2) / 3}
        for step, call in enumerate(order):
            if call == "s":
                extra = None if ckpt.rank else {"n": step}
                assert ckpt.snapshot(f"s{step}", own, extra=extra, names=stacked, dtype="bf16")
            else:
                ckpt.save(call, {f"{call}{ckpt.rank}": numbered(3)}, dtype="fp16")
        return own

    first, second = on_threads(folder, 2, train, rescue=True)
    assert_same(tiepoint.open(folder).load(f"s{len(order) - 1}").model, first | second)


def test_a_snapshot_is_rescued_under_the_functions_names(folder):
    def function(state_dict):
        return {"layers": stacked(state_dict)["layers"][:, :3]}

    def train(ckpt):
        own = {f"layer{ckpt.rank}": numbered(4) / 3}
        for step in (1, 2):
            own[f"layer{ckpt.rank}"] += 1
            options = {"names": function, "dtype": "bfloat16", "config": {"a": 1}, "step": step}
            assert ckpt.snapshot(f"step-{step}", own, extra={"n": step}, **options)
        return own

    first, second = on_threads(folder, 2, train, rescue=True)
    with tiepoint.Checkpointer(folder) as ckpt:
        found = ckpt.load("latest")
    assert_same(found.model, first | second)
    assert_same(on_disk(found.info), {"layers": function(found.model)["layers"].bfloat16()})


def test_empty_tensors_scalars_and_packed_pairs(ckpt):
    pairs = torch.arange(6, dtype=torch.uint8).view(2, 3).view(torch.float4_e2m1fn_x2)
    model = {"empty": torch.zeros(0, 2), "scalar": torch.tensor(3.0), "pairs": pairs}
    info = ckpt.save("a", model, names=lambda s: {f"new.{n}": t for n, t in s.items()})
    assert sorted(on_disk(info)) == ["empty", "new.pairs", "new.scalar"]
    assert_same(ckpt.load("a").model, model)
    with pytest.raises(tiepoint.UsageError, match="four bits"):
        ckpt.save("b", model, names=lambda s: {"pairs": s["pairs"].T})


class Fused(torch.nn.Module):
    """A Llama's weights as a trainer of one's own might hold them, with a padded vocabulary."""

    def __init__(self, llama):
        super().__init__()
        state = weights(llama)
        del state["lm_head.weight"]
        table = state.pop("model.embed_tokens.weight")
        self.table = torch.nn.Parameter(torch.cat([table, torch.ones(3, table.shape[1])]))
        self.head = self.table
        self.rest = torch.nn.Parameter(torch.cat([tensor.flatten() for tensor in state.values()]))
        self.shapes = {name: tensor.shape for name, tensor in state.items()}

    def to_hf(self, state_dict):
        parts = state_dict["rest"].split([shape.numel() for shape in self.shapes.values()])
        made = {n: part.view(self.shapes[n]) for n, part in zip(self.shapes, parts, strict=True)}
        return made | {"model.embed_tokens.weight": state_dict["table"][:-3]}


def test_a_loop_resumes_exactly_from_what_from_pretrained_opens(folder):
    llama = tiny("llama", tie_word_embeddings=True)

    def train(target, last):
        model = Fused(llama)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        options = {"names": model.to_hf, "config": llama.config, "dtype": torch.bfloat16}
        with tiepoint.Checkpointer(target) as ckpt:
            for _ in ckpt.steps(last, model, optimizer=optimizer, **options):
                sum(p.sin().sum() for p in model.parameters()).backward()
                optimizer.step()
                optimizer.zero_grad()
        return model

    train(folder, 2)
    model = train(folder, 4)
    assert_same(weights(model), weights(train(folder / "unbroken", 4)))
    served = from_pretrained(type(llama), folder / "step-4")
    llama.load_state_dict(model.to_hf(weights(model)), strict=False)
    assert served.dtype == torch.bfloat16
    assert_same(weights(served), weights(llama.bfloat16()))
    assert logits(served).isfinite().all()
    command(sys.executable, "-m", "tiepoint", "export", folder / "step-4", folder.parent / "out")
    assert_same(weights(from_pretrained(type(llama), folder.parent / "out")), weights(served))


def test_a_config_is_written_as_it_is_given(ckpt):
    config = {"model_type": "mine", "dtype": "float16", "name": "é"}
    info = ckpt.save("a", tiny("llama"), config=config)
    assert json.loads(Path(info.path, "config.json").read_text()) == config
    for bad, cause in [("config.json", "must be a dict"), ({"a": {1}}, "written as JSON")]:
        with pytest.raises(tiepoint.UsageError, match=cause):
            ckpt.save("b", {"w": numbered(2)}, config=bad)
    for both in ({"names": dict, "rename": {}}, {"config": {}, "files": {"config.json": "{}"}}):
        with pytest.raises(tiepoint.UsageError, match="not both"):
            ckpt.save("b", {"w": numbered(2)}, **both)


def test_the_stored_checkpoint_with_a_function_and_a_cast_opens():
    """tests/formats/v1-unpublished is never changed."""
    run = tiepoint.open(ROOT / "tests/formats")
    run.verify("v1-unpublished")
    table = numbered(8, 3) / 7
    found = run.load("v1-unpublished").model
    assert_same(found, {"table": table, "head": table, "counts": torch.arange(4)})
    assert found["table"] is found["head"]
    assert_same(dict(run.weights("v1-unpublished")), {"embed.weight": table[:5].bfloat16()})
