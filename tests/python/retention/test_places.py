"""Saving and loading by a checkpoint's path, which may be a link or begin with `~`."""

import accelerate
import pytest
import torch
import torch.distributed.checkpoint as dcp

import tiepoint
from tiepoint.accelerate import save_state
from tiepoint.dcp import StorageReader, StorageWriter

pytestmark = [
    pytest.mark.filterwarnings("ignore:torch.distributed is disabled"),
    pytest.mark.usefixtures("forget_the_accelerator"),
]


def layer(value):
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.constant_(model.weight, value)
    return model


@pytest.fixture(params=["accelerate", "dcp", "import"])
def save(request, tmp_path):
    def run(path, value):
        if request.param == "accelerate":
            accelerator = accelerate.Accelerator(cpu=True)
            accelerator.prepare(layer(value))
            save_state(accelerator, path)
        elif request.param == "dcp":
            dcp.save({"model": layer(value).state_dict()}, storage_writer=StorageWriter(path))
        else:
            torch.save({"model": layer(value).state_dict()}, tmp_path / "saved.pt")
            tiepoint.import_torch(tmp_path / "saved.pt", path, overwrite=True)

    return run


def value_at(path):
    state = {"model": layer(0).state_dict()}
    dcp.load(state, storage_reader=StorageReader(path))
    return state["model"]["weight"].item()


@pytest.mark.parametrize("ending", ["", "/"])
def test_a_link_to_another_runs_checkpoint_loads_and_gives_way_to_a_save(tmp_path, save, ending):
    base, link = tmp_path / "base" / "a", tmp_path / "fork" / "b"
    save(base, 1)
    link.parent.mkdir()
    link.symlink_to(base)
    assert value_at(link) == 1
    with pytest.warns(tiepoint.CheckpointWarning, match="b.replaced"):
        save(f"{link}{ending}", 2)
    assert (value_at(base), value_at(link)) == (1, 2)


@pytest.mark.parametrize("save", ["accelerate", "dcp"], indirect=True)
@pytest.mark.parametrize("is_there", [False, True], ids=["nothing", "empty"])
def test_saves_go_through_a_link_that_was_made_for_them(tmp_path, save, is_there):
    behind, link = tmp_path / "disk" / "a", tmp_path / "last"
    (behind if is_there else behind.parent).mkdir(parents=True)
    link.symlink_to(behind)
    for value in (1, 2):
        save(link, value)
        assert link.is_symlink() and value_at(behind) == value


def test_a_tilde_is_the_home_folder(tmp_path, save, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    save("~/run/a", 1)
    assert value_at("~/run/a") == value_at(tmp_path / "home" / "run" / "a") == 1


def test_a_run_that_is_in_a_folder_named_tilde_is_still_found(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    dcp.save({"model": layer(1).state_dict()}, storage_writer=StorageWriter("./~/run/a"))
    with pytest.warns(tiepoint.CheckpointWarning, match="folder named '~'"):
        assert value_at("~/run/a") == 1
