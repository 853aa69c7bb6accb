import argparse
import io
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

import tiepoint
import training
from checks import assert_same, numbered, on_disk, weights
from models import Tied, from_pretrained, tiny, train
from ranks import in_processes
from tiepoint.dcp import StorageReader, StorageWriter

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


class App:
    """The training state as DCP's users write it."""

    def __init__(self, seed):
        self.model = tiny("llama", seed)
        if dist.is_initialized():
            for module in (*self.model.model.layers, self.model):
                fully_shard(module)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01 * (1 + seed))

    def state_dict(self):
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optim": optimizer}

    def load_state_dict(self, state):
        given = {"model_state_dict": state["model"], "optim_state_dict": state["optim"]}
        set_state_dict(self.model, self.optimizer, **given)


def save_both_ways(folder):
    app = App(0)
    train(app.model, app.optimizer, range(2))
    dcp.save({"app": app}, storage_writer=dcp.FileSystemWriter(folder / "stock"))
    dcp.save({"app": app}, storage_writer=StorageWriter(folder / "ours", model=app.model, step=2))
    dcp.async_save({"app": app}, storage_writer=StorageWriter(folder / "async")).result()
    dcp.save({"app": app}, storage_writer=StorageWriter(folder / "apart"), use_collectives=False)
    for name in ("planned", "cached"):
        planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
        dcp.save({"app": app}, storage_writer=StorageWriter(folder / name), planner=planner)
    return training.whole_weights(app.model)


def resume_each(folder, names):
    results = []
    for reader in [
        dcp.FileSystemReader(folder / "stock"),
        *(StorageReader(folder / n) for n in names),
    ]:
        app = App(1)
        dcp.load({"app": app}, storage_reader=reader)
        train(app.model, app.optimizer, range(2, 4))
        results.append(training.whole_weights(app.model))
    return results


def test_a_script_switches_by_its_storage_argument(folder):
    saved, _ = in_processes(2, save_both_ways, folder)
    info = tiepoint.open(folder).list()[0]
    assert (info.step, info.ties) == (2, [["model.embed_tokens.weight", "lm_head.weight"]])
    assert "lm_head.weight" not in on_disk(info)
    model = tiny("llama")
    assert_same(weights(from_pretrained(type(model), info.path)), saved)
    model.config.save_pretrained(folder / "async")
    assert_same(weights(from_pretrained(type(model), folder / "async")), saved)

    tiepoint.import_torch(folder / "stock", folder / "imported")
    assert_same(tiepoint.open(folder).load("imported").model, saved)
    names = ["ours", "async", "apart", "cached", "imported"]
    by_dcp, *ours = in_processes(3, resume_each, folder, names)[0]
    assert_same(ours, [by_dcp] * len(names))


def fails_on_one_rank(folder):
    state = {"model": {"w": numbered(2)}, f"rank{dist.get_rank()}": 0}
    if dist.get_rank() == 1:
        state["object"] = argparse.Namespace()
    with pytest.raises(dcp.CheckpointException, match="'object' is a Namespace"):
        dcp.save(state, storage_writer=StorageWriter(folder / "a", timeout=200))
    if dist.get_rank() == 1:
        dcp.save({"w": numbered(2)}, storage_writer=StorageWriter(folder / "alone"), no_dist=True)


def test_one_ranks_failure_fails_all_and_one_rank_may_save_alone(folder):
    in_processes(2, fails_on_one_rank, folder)
    assert [(info.name, info.world_size) for info in tiepoint.open(folder).list()] == [("alone", 1)]


def saves_in_two_groups(folder):
    groups = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])]
    index = dist.get_rank() // 2
    writer = StorageWriter(folder / f"group-{index}", timeout=60)
    dcp.save({"w": numbered(2) + index}, storage_writer=writer, process_group=groups[index])


def test_two_process_groups_save_to_one_run_at_once(folder):
    in_processes(4, saves_in_two_groups, folder)
    for index in range(2):
        assert_same(tiepoint.open(folder).load(f"group-{index}").model, {"w": numbered(2) + index})


def test_a_compiled_models_own_names_resume_and_so_do_plain_ones(folder):
    saved = Tied(0)
    dcp.save(
        {"model": torch.compile(saved).state_dict()}, storage_writer=StorageWriter(folder / "a")
    )
    for wrap in (torch.compile, lambda module: module):
        model = Tied(1)
        dcp.load({"model": wrap(model).state_dict()}, storage_reader=StorageReader(folder / "a"))
        assert_same(weights(model), weights(saved))


def test_plain_values_come_back_and_are_no_pickles(target):
    values = {
        "random": (random.getstate(), np.random.get_state()),
        "groups": [{"rate": 0.5, "moment": numbered(2)}, {"names": ["a", "b"]}],
        "scalar": torch.tensor(7),
    }
    writer = StorageWriter("elsewhere")
    state = {"model": Tied().state_dict(), "log": io.BytesIO(b"a"), **values}
    dcp.save(state, storage_writer=writer, checkpoint_id=f"{target}/a")
    native = tiepoint.open(target).load("a")
    assert_same({key: native.extra[key] for key in values}, values)
    groups = [{"rate": 0, "moment": torch.zeros(2)}, {"names": []}]
    loaded = {"random": None, "groups": groups, "scalar": torch.tensor(0), "log": None}
    dcp.load(loaded, storage_reader=StorageReader(f"{target}/latest"))
    assert loaded.pop("log").getvalue() == b"a"
    assert_same(loaded, values)


def test_an_object_needs_allow_pickle_on_both_sides(folder):
    state = {"w": numbered(2), "arguments": argparse.Namespace(a=1)}
    dcp.save(state, storage_writer=StorageWriter(folder / "a", allow_pickle=True))
    loaded = {"arguments": None}
    with pytest.raises(dcp.CheckpointException, match="allow_pickle=True if you trust"):
        dcp.load(loaded, storage_reader=StorageReader(folder / "a"))
    dcp.load(loaded, storage_reader=StorageReader(folder / "a", allow_pickle=True))
    assert loaded["arguments"].a == 1


def test_an_undeclared_tie_opens_in_from_pretrained(folder):
    model = training.build("parameter", 0)
    dcp.save(model.state_dict(), storage_writer=StorageWriter(folder / "a", model=model))
    assert_same(weights(type(model).from_pretrained(folder / "a")), weights(model))


def test_the_reader_takes_any_checkpoint_and_finds_damage(ckpt, folder):
    model, other = Tied(), Tied(1).double()
    ckpt.save("a", model)
    dcp.load({"model": other}, storage_reader=StorageReader(folder / "a"))
    assert_same(weights(other), weights(model.double()))
    file = folder / "a" / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-1] + b"\1")
    with pytest.raises(dcp.CheckpointException, match="model.safetensors"):
        dcp.load(other.state_dict(), storage_reader=StorageReader(folder / "a", model_key=""))


@pytest.mark.parametrize("name", ["latest", ".hidden"])
def test_a_folder_may_have_any_name(folder, name):
    kinds = (dcp.FileSystemWriter, dcp.FileSystemReader), (StorageWriter, StorageReader)
    for writer, reader in kinds:
        run = folder / writer.__name__
        for value, place in enumerate(["a", name, name, "b"]):
            dcp.save({"model": {"w": torch.tensor(value)}}, storage_writer=writer(run / place))
        state = {"model": {"w": torch.tensor(-1)}}
        dcp.load(state, storage_reader=reader(run / name))
        assert state["model"]["w"] == 2


def test_the_writer_takes_declared_ties(folder):
    model = torch.nn.ParameterDict({"a": torch.ones(3), "b": torch.ones(3)})
    writer = StorageWriter(folder / "tied", model=model, ties=[["a", "b"]])
    dcp.save({"model": model.state_dict()}, storage_writer=writer)
    loaded = tiepoint.open(folder).load("tied").model
    assert loaded["a"].data_ptr() == loaded["b"].data_ptr()
