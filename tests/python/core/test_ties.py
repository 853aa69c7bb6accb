"""Ties and replicas, in plain modules and bare state_dicts."""

import pytest
import torch
from torch import nn

import tiepoint
from checks import assert_same, numbered, on_disk, weights
from models import Tied, train
from ranks import on_threads
from tiepoint import Shard


def test_one_parameter_under_three_names_is_stored_once_and_loads_by_any(folder):
    parameter = nn.Parameter(numbered(6, 4))
    model = nn.Module()
    model.first = model.second = model.third = parameter
    info = on_threads(folder, 2, lambda ckpt: ckpt.save("a", model))[0]
    assert info.ties == [["first", "second", "third"]]
    assert_same(on_disk(info), {"first": parameter})

    other = nn.Module()
    other.third = nn.Parameter(torch.zeros(6, 4))
    loaded = tiepoint.open(folder).load("a", other)
    assert (loaded.missing, loaded.unexpected) == ([], [])
    assert_same(other.third, parameter)


def test_a_bare_state_dict_is_tied_by_its_views_and_comes_back_as_one_object(ckpt):
    model = Tied()
    assert ckpt.save("a", model.state_dict()).ties == [["embed.weight", "head.weight"]]
    whole = ckpt.load().model
    assert whole["embed.weight"] is whole["head.weight"]
    assert_same(whole, weights(model))
    fresh = Tied(seed=1)
    ckpt.load("a", fresh.state_dict())
    assert_same(weights(fresh), weights(model))


def test_a_declared_tie_across_stages_is_stored_once_and_checked(folder):
    def save(ckpt, name, error):
        table = numbered(6, 4)
        table[5, 3] += error * (ckpt.rank == 2)
        stage = [{"embed": table}, {"middle": numbered(2)}, {"head": table}][ckpt.rank]
        return ckpt.save(name, stage, ties=[["head", "embed"]])

    info = on_threads(folder, 3, lambda ckpt: save(ckpt, "equal", 0))[0]
    assert info.ties == [["head", "embed"]]
    assert on_disk(info).keys() == {"head", "middle"}

    def refused(ckpt):
        with pytest.raises(tiepoint.MismatchError, match="embed.*head|head.*embed"):
            save(ckpt, "diverged", 1)
        assert ckpt.latest().name == "equal"

    on_threads(folder, 3, refused)


def test_views_that_only_share_a_buffer_are_no_tie(ckpt):
    buffer = numbered(40)
    state = {"ih": buffer[:12].view(4, 3), "hh": buffer[12:36], "b": buffer[36:], "all": buffer}
    state["reshaped"] = buffer[:12].view(3, 4)
    info = ckpt.save("a", state)
    assert info.ties == []
    assert_same(on_disk(info), state)


def test_one_empty_placeholder_does_not_tie_the_tensors_that_it_stands_for(folder):
    wholes = {"a": numbered(4), "b": -numbered(4)}
    nothing = torch.empty(0)

    def save(ckpt):
        state = {n: Shard.flat(nothing if ckpt.rank else t, (4,), 0) for n, t in wholes.items()}
        return ckpt.save("a", state)

    assert_same(on_disk(on_threads(folder, 2, save)[0]), wholes)


def test_replicas_are_compared_by_their_bits(folder):
    def body(ckpt):
        replica = torch.tensor([1.0, float("nan")])
        ckpt.save("with-nan", {"scale": replica})
        replica.view(torch.int32)[0] ^= ckpt.rank
        with pytest.raises(tiepoint.MismatchError, match="scale") as raised:
            ckpt.save("one-bit", {"scale": replica})
        assert "rank" in str(raised.value)
        info = ckpt.save("allowed", {"scale": replica}, may_differ=["sc*"])
        assert on_disk(info)["scale"][0] == 1.0

    on_threads(folder, 2, body)


def test_aliases_copy_writes_every_name_and_still_records_the_tie(ckpt):
    model = Tied()
    info = ckpt.save("a", model, aliases="copy")
    assert info.ties == [["embed.weight", "head.weight"]]
    assert_same(on_disk(info), weights(model))


def untied(seed):
    model = Tied(seed)
    model.head.weight = nn.Parameter(torch.rand_like(model.embed.weight))
    return model


def test_a_recorded_tie_that_is_split_here_is_filled_with_a_warning(ckpt):
    ckpt.save("a", Tied())
    model = untied(1)
    with pytest.warns(tiepoint.CheckpointWarning, match="head.weight.*retie=True") as caught:
        ckpt.load("a", model)
    assert caught[0].filename == __file__
    assert model.head.weight is not model.embed.weight
    assert_same(weights(model), weights(Tied()))


def test_retie_makes_one_parameter_that_trains_as_the_saved_one_did(ckpt):
    saved = Tied()
    saved_optimizer = torch.optim.Adam(saved.parameters())
    train(saved, saved_optimizer, range(2))
    ckpt.save("a", saved, optimizer=saved_optimizer)

    model = untied(1)
    optimizer = torch.optim.Adam(model.named_parameters())
    ckpt.load("a", model, optimizer=optimizer, retie=True)
    assert model.head.weight is model.embed.weight
    train(saved, saved_optimizer, range(2, 4))
    train(model, optimizer, range(2, 4))
    assert_same(weights(model), weights(saved))
    assert ckpt.save("b", model, optimizer=optimizer).ties == [["embed.weight", "head.weight"]]


def test_a_destination_that_ties_different_values_is_refused_and_unchanged(ckpt):
    ckpt.save("a", untied(0))
    model = Tied(seed=1)
    with pytest.raises(tiepoint.MismatchError, match="head.weight"):
        ckpt.load("a", model)
    assert_same(weights(model), weights(Tied(seed=1)))


def test_a_tied_name_that_the_checkpoint_lacks_is_not_missing(ckpt):
    state = weights(Tied())
    del state["head.weight"]
    ckpt.save("a", state)
    model = Tied(seed=1)
    assert ckpt.load("a", model).missing == []
    assert_same(weights(model), weights(Tied()))


def test_each_part_has_its_own_ties(ckpt):
    parts = {"ema": Tied(1), "pair": {"x": numbered(2), "y": numbered(2)}}
    info = ckpt.save("a", Tied(), parts=parts, ties={"pair": [["y", "x"]]})
    assert sorted(info.ties) == [
        ["ema/embed.weight", "ema/head.weight"],
        ["embed.weight", "head.weight"],
        ["pair/y", "pair/x"],
    ]
