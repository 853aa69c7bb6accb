"""`tiepoint import` of what Orbax has saved."""

import json
import sys

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import tiepoint
from jax_trees import Net, abstract, assert_same_tree, counted, on, params, step
from manual import DOCS, commands, run_here
from ranks import command


def imported(*words, check=True):
    return command(sys.executable, "-m", "tiepoint", "import", *words, check=check)


@pytest.fixture
def steps(tmp_path):
    """Orbax's folder of steps, and what its last one holds."""
    weights = params() | {"large": jax.device_put(counted(1024, 512), on("y", "x"))}
    adam = optax.adamw(0.1)
    state = {
        "params": weights | {"small": counted(2, dtype="int4")},
        "opt": adam.update(weights, adam.init(weights), weights)[1],
        "key": jax.random.key(3, impl="rbg"),
        "seen": 7,
        "wide": np.array([2**40, 1]),
    }
    items = {"state": ocp.args.StandardSave(state), "meta": ocp.args.JsonSave({"a": 1})}
    with ocp.CheckpointManager(tmp_path / "orbax") as manager:
        for number in (9, 10):
            manager.save(number, args=ocp.args.Composite(**items))
    return tmp_path / "orbax", state


def test_a_step_loads_as_the_trees_that_were_saved(steps, folder):
    source, state = steps
    imported(source / "10", folder / "a")
    like, run = abstract(state | {"seen": 0, "wide": np.zeros(2, int)}), tiepoint.open(folder)
    found = run.load("a", like.pop("params"), extra=like)
    assert_same_tree({"params": found.model} | {key: found.extra[key] for key in like}, state)
    assert found.info.step == 10
    assert json.loads(run.read_file("a", "orbax/meta/metadata")) == {"a": 1}


def test_the_state_of_a_module_loads_into_one(tmp_path, folder):
    model, other = Net(0), Net(1)
    optimizer, fresh = (nnx.Optimizer(m, optax.adam(0.1), wrt=nnx.Param) for m in (model, other))
    step(model, optimizer)
    with ocp.StandardCheckpointer() as saver:
        saver.save(tmp_path / "orbax", {"net": nnx.state(model), "optimizer": nnx.state(optimizer)})
    imported(tmp_path / "orbax", folder / "a", "--model-key", "net")
    tiepoint.open(folder).load("a", other, extra={"optimizer": fresh})
    assert_same_tree(jax.tree.leaves([other, fresh]), jax.tree.leaves([model, optimizer]))


def test_a_train_state_loads_whole(tmp_path, folder):
    fresh = TrainState.create(apply_fn=None, params=params(), tx=optax.adam(0.1))
    state = fresh.apply_gradients(grads=params())
    with ocp.StandardCheckpointer() as saver:
        saver.save(tmp_path / "orbax", state)
    imported(tmp_path / "orbax", folder / "a", "--model-key", ".")
    assert_same_tree(tiepoint.open(folder).load("a", fresh).model, state)


def test_the_manuals_way_from_orbax_and_back(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    adam = optax.adam(0.1)
    state = {"params": params(), "opt_state": adam.update(params(), adam.init(params()))[1]}
    (words,) = commands(DOCS / "moving.md", "tiepoint import", "Orbax")
    with ocp.StandardCheckpointer() as orbax:
        orbax.save(tmp_path / "orbax/1000", state)
        orbax.wait_until_finished()
        imported(*words[2:])
        run_here(DOCS / "moving.md", "Orbax", abstract(state))
        assert_same_tree(orbax.restore(tmp_path / "back", abstract(state)), state)


def test_what_cannot_be_imported_is_named_and_leaves_nothing(steps, folder):
    def refusal(source, *words):
        result = imported(source, folder / "a", *words, check=False)
        assert result.returncode != 0 and "Traceback" not in result.stderr, result.stderr
        assert not folder.exists()
        return result.stderr

    source, _ = steps
    assert f"give one, such as '{source / '10'}'" in refusal(source)
    assert "no tree of arrays at 'absent'" in refusal(source / "9", "--model-key", "absent")
    unfinished = (source / "9").rename(source / "9.orbax-checkpoint-tmp")
    assert "has not finished writing" in refusal(unfinished)
    max(source.glob("10/state/ocdbt*/d/*"), key=lambda path: path.stat().st_size).write_bytes(b"")
    assert "Orbax cannot read" in refusal(source / "10")
