"""Loading into modules: names, strictness, casts, the meta device, extra state, parts."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import tiepoint
from awkward import WithExtraState
from checks import assert_same, numbered, on_disk, weights
from models import Tied, tokens, train
from ranks import on_threads


def test_names_lose_their_wrappers_but_not_a_child_that_is_called_module(ckpt):
    def make(seed):
        return nn.ModuleDict({"module": Tied(seed)})

    model = make(0)
    model.module.up = torch.compile(model.module.up, backend="eager")
    model.module.down = checkpoint_wrapper(model.module.down)
    wrapped = torch.compile(nn.DataParallel(model), backend="eager")
    ckpt.save("a", wrapped)
    assert_same(ckpt.load().model, weights(make(0)))
    ckpt.save("b", make(1))
    ckpt.load("b", wrapped)
    assert_same(model.module.up.weight, make(1).module.up.weight)


def test_rename_goes_to_stored_names_on_save_and_from_them_on_load(ckpt):
    info = ckpt.save("a", Tied(), rename=lambda name: "net." + name)
    assert info.ties == [["net.embed.weight", "net.head.weight"]]
    model = Tied(seed=1)
    ckpt.load("a", model, rename=lambda name: name.removeprefix("net."))
    assert_same(weights(model), weights(Tied()))

    ckpt.save("b", {"x": numbered(2), "y": -numbered(2)})
    assert_same(ckpt.load("b", rename={"x": "y", "y": "x"}).model["y"], numbered(2))
    with pytest.raises(tiepoint.LayoutError, match="lacks 'x'"):
        ckpt.load("b", {"x": torch.zeros(2), "y": torch.zeros(2)}, rename={"x": "z"})
    with pytest.raises(tiepoint.UsageError, match="both 'x' and 'y'"):
        ckpt.load("b", rename={"x": "y"})


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda state: state.update(added=torch.zeros(1)), "added"),
        (lambda state: state.pop("b"), "'b'"),
        (lambda state: state.update(b=torch.zeros(4)), r"\[4\]"),
        (lambda state: state.update(b=torch.zeros(3).half()), "cast=True"),
    ],
    ids=["missing", "unexpected", "shape", "dtype"],
)
def test_a_load_that_one_rank_must_refuse_changes_nothing_on_any(folder, change, cause):
    with tiepoint.Checkpointer(folder) as ckpt:
        ckpt.save("a", {"a": numbered(2), "b": numbered(3)})

    def load(ckpt):
        state = {"a": torch.zeros(2)}
        if ckpt.rank == 1:
            state["b"] = torch.zeros(3)
            change(state)
        with pytest.raises(tiepoint.LayoutError, match=cause):
            ckpt.load("a", state)
        assert not any(tensor.any() for tensor in state.values())
        assert ckpt.latest().name == "a"

    on_threads(folder, 2, load)


def test_a_name_is_unexpected_only_if_no_rank_wants_it(folder):
    with tiepoint.Checkpointer(folder) as ckpt:
        ckpt.save("a", {name: numbered(2) for name in "abc"})

    def load(ckpt):
        state = {"ab"[ckpt.rank]: torch.zeros(2), "new": torch.full((1,), 5.0)}
        loaded = ckpt.load("a", state, strict=False)
        assert (loaded.missing, loaded.unexpected) == (["new"], ["c"])
        assert_same(loaded.model, {"ab"[ckpt.rank]: numbered(2), "new": torch.full((1,), 5.0)})

    on_threads(folder, 2, load)


def test_cast_converts_to_the_destinations_dtype(ckpt):
    torch.manual_seed(0)
    large = torch.randn(1500, 1001)
    ckpt.save("a", {"w": large, "v": numbered(3)})
    state = {"w": torch.zeros(1001, 1500, dtype=torch.bfloat16).t(), "v": np.zeros(3)}
    ckpt.load("a", state, cast=True)
    assert_same(state, {"w": large.bfloat16(), "v": np.arange(1.0, 4.0)})


def test_a_meta_model_gets_its_values_and_keeps_its_ties_and_its_optimizer(ckpt):
    saved = Tied()
    saved_optimizer = torch.optim.Adam(saved.parameters())
    train(saved, saved_optimizer, range(2))
    ckpt.save("a", saved, optimizer=saved_optimizer)
    with torch.device("meta"):
        model = Tied()
    model.up.weight.no_decay = True
    optimizer = torch.optim.Adam(model.parameters())
    ckpt.load("a", model, optimizer=optimizer)
    assert model.head.weight is model.embed.weight and model.up.weight.no_decay
    train(saved, saved_optimizer, range(2, 4))
    train(model, optimizer, range(2, 4))
    assert_same(weights(model), weights(saved))


def test_a_meta_state_dict_gets_its_values(ckpt):
    ckpt.save("a", Tied())
    with torch.device("meta"):
        state = Tied().state_dict()
    ckpt.load("a", state)
    assert_same(dict(state), weights(Tied()))


def test_a_refused_load_leaves_a_meta_model_on_meta(ckpt):
    ckpt.save("a", nn.Linear(2, 3))
    model = nn.Linear(2, 4, device="meta")
    with pytest.raises(tiepoint.LayoutError):
        ckpt.load("a", model)
    assert model.weight.is_meta and model.bias.is_meta


def test_a_buffer_that_stays_on_meta_is_missing_with_a_warning(ckpt):
    ckpt.save("a", nn.Linear(2, 3))
    model = nn.Linear(2, 3, device="meta")
    model.register_buffer("inv_freq", torch.ones(2, device="meta"), persistent=False)
    with pytest.warns(tiepoint.CheckpointWarning, match="inv_freq.*meta"):
        assert ckpt.load("a", model).missing == ["inv_freq"]
    assert not model.weight.is_meta


def test_autograd_notices_a_load_and_inference_tensors_take_one(ckpt):
    ckpt.save("a", Tied())
    model = Tied(seed=1)
    loss = model(tokens(0)).sum()
    ckpt.load("a", model)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        frozen = Tied(seed=1).double()
    ckpt.load("a", frozen, cast=True)
    assert_same(weights(frozen), weights(Tied().double()))


def test_extra_state_of_any_kind_reaches_its_module(ckpt):
    states = [{"scale": numbered(2), "calls": 3}, numbered(5, dtype=torch.uint8), None]
    ckpt.save("a", nn.Sequential(*map(WithExtraState, states)))
    model = nn.Sequential(*map(WithExtraState, [{}, torch.zeros(0, dtype=torch.uint8), "old"]))
    ckpt.load("a", model)
    assert_same([module.state for module in model], states)


def test_a_tensor_that_a_state_dict_hook_made_reaches_its_module(ckpt):
    def make(seed):
        torch.manual_seed(seed)
        module = nn.Linear(2, 3)

        def negate(module, state_dict, *_):
            state_dict["weight"] = -state_dict["weight"].detach()

        module.register_state_dict_post_hook(negate)
        module.register_load_state_dict_pre_hook(negate)
        return module

    assert_same(on_disk(ckpt.save("a", make(0)))["weight"], -make(0).weight)
    model = make(1)
    ckpt.load("a", model)
    assert_same(model.weight, make(0).weight)


def test_several_models_share_one_commit(ckpt):
    critic = Tied(1)
    critic_optimizer = torch.optim.Adam(critic.parameters(), lr=0.5)
    train(critic, critic_optimizer, range(2))
    info = ckpt.save("a", Tied(0), parts={"critic": (critic, critic_optimizer), "ema": Tied(2)})
    assert sorted(info.parts) == ["critic", "ema"]
    assert_same(on_disk(info, "ema")["up.weight"], Tied(2).up.weight)

    fresh = Tied(9)
    optimizer = torch.optim.Adam(fresh.parameters())
    loaded = ckpt.load("a", parts={"critic": (fresh, optimizer), "ema": None})
    assert loaded.model == {}
    assert_same(weights(fresh), weights(critic))
    assert_same(optimizer.state_dict(), critic_optimizer.state_dict())
    assert_same(loaded.parts["ema"], weights(Tied(2)))
    with pytest.raises(tiepoint.NotFoundError, match="no part 'reward'"):
        ckpt.load("a", parts={"reward": None})
    with pytest.raises(tiepoint.LayoutError, match="reward"):
        ckpt.load("a", parts={"reward": Tied()})


def test_stages_that_give_one_name_to_different_tensors_are_refused(ckpt):
    with pytest.raises(tiepoint.UsageError, match="two different entries are named 'weight'"):
        ckpt.save("a", [nn.Linear(2, 2), nn.Linear(2, 2)])


def test_files_are_attached_and_a_model_can_span_several(ckpt, tmp_path):
    (tmp_path / "source").write_bytes(b"copied")
    files = {"notes.txt": "text", "sub/raw.bin": b"\0", "copy": tmp_path / "source"}
    info = ckpt.save("a", Tied(), files=files, max_file_size=400)
    assert [ckpt.read_file("a", path) for path in files] == [b"text", b"\0", b"copied"]
    assert Path(info.path, "model.safetensors.index.json").exists()
    assert_same(ckpt.load().model, weights(Tied()))
