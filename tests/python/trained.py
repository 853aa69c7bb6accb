"""Runs with training state, and what must hold of them on any store."""

import json
import os
import signal
import subprocess
import time

import numpy as np
import torch

import tiepoint
from checks import rounded
from models import Tied, train
from programs import run as tiepoint_command

WHOLE_STATE = ["blocks.bin", "table.pb", "tensors.safetensors", "values.pb"]
STRIPPED_STATE = ["stripped.blocks.bin", "stripped.table.pb", "table.pb"]


def train_run(target, steps=3, model=None, saving=None, **options):
    """Saves step-1 and so on with Adam's state. Returns the weights of each step."""
    model = Tied() if model is None else model
    optimizer, weights = torch.optim.Adam(model.parameters(), lr=0.01), {}
    with tiepoint.Checkpointer(target, timeout=60, **options) as ckpt:
        for step in range(1, steps + 1):
            train(model, optimizer, [step])
            state = {
                "optimizer": optimizer,
                "extra": {"epoch": step},
                "metrics": {"loss": 1 / step},
            }
            ckpt.save(f"step-{step}", model, step=step, **state, **(saving or {}))
            weights[step] = {name: one.clone() for name, one in model.state_dict().items()}
    return weights


def stripped(target):
    return [info.name for info in tiepoint.open(target).list() if info.stripped]


def as_json(*words):
    return json.loads(tiepoint_command("--json", *words).stdout)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def assert_is_mean(actual, sources):
    """Each element is the float64 mean, rounded to its dtype."""
    assert actual.keys() == sources[0].keys()
    for name, tensor in actual.items():
        mean = sum(one[name].double() for one in sources) / len(sources)
        assert_equal(tensor, rounded(mean, tensor.dtype))


def assert_all_four_work(root):
    """`root` is a new folder, prefix or daemon."""
    target = f"{root}/run"
    weights = train_run(target)
    run = tiepoint.open(target)
    assert tiepoint.stats(target)[0].change > 1
    before = tiepoint.runs(root)[0]
    assert (before.name, before.checkpoints, before.last) == ("run", 3, "step-3")

    tiepoint_command("strip", f"{target}/step-1")
    run.verify("step-1")
    assert_equal(run.load("step-1").model, weights[1])
    assert stripped(target) == ["step-1"]
    assert tiepoint.runs(root)[0].state_size < before.state_size * 0.7

    tiepoint_command("average", target, "--last=3", f"--to={target}/mean")
    assert_is_mean(run.load("mean").model, list(weights.values()))
    assert run.latest().name == "step-3"


def assert_mirror_follows_strips(source, backup):
    weights = train_run(source)
    copies = tiepoint.mirror(source, backup, timeout=30)
    assert [next(copies).name for _ in range(3)] == ["step-1", "step-2", "step-3"]
    path = tiepoint.open(backup).list()[0].path
    tiepoint.strip(f"{source}/step-1")
    copy = next(copies)
    assert (copy.name, copy.path, copy.stripped) == ("step-1", path, True)
    copies.close()

    # One that begins later goes on from there, and copies nothing twice.
    tiepoint.strip(f"{source}/step-2")
    assert next(tiepoint.mirror(source, backup, timeout=30)).name == "step-2"
    mirrored = tiepoint.open(backup)
    assert [(one.name, one.stripped) for one in mirrored.list()] == [
        ("step-1", True),
        ("step-2", True),
        ("step-3", False),
    ]
    mirrored.verify("step-2")
    assert_equal(mirrored.load("step-2").model, weights[2])


def assert_killed_strips_leave_it_whole_or_stripped(target, rounds, files_in):
    """`files_in` lists a checkpoint's state folder. The originals of a cast make a strip long."""
    weights = {"w": np.random.default_rng(0).standard_normal(3 << 20, np.float32)}
    names = [f"step-{step}" for step in range(rounds + 2)]
    with tiepoint.Checkpointer(target) as ckpt:
        for name in names:
            ckpt.save(name, weights, extra={"moment": weights["w"][:999] + 1}, dtype="float16")
    start = time.monotonic()
    tiepoint_command("strip", f"{target}/{names[0]}")
    whole_time, run, kills = time.monotonic() - start, tiepoint.open(target), 0
    for number, name in enumerate(names[1:-1]):
        with subprocess.Popen(["tiepoint", "strip", f"{target}/{name}"]) as process:
            time.sleep(whole_time * (0.3 + 0.7 * number / rounds))
            os.kill(process.pid, signal.SIGKILL)
        kills += process.returncode != 0
        run.verify(name)
        loaded = run.load(name)
        assert ("moment" in loaded.extra) != loaded.info.stripped
        assert run.strip(name).stripped
        assert files_in(name) == sorted([*STRIPPED_STATE, "stripped.safetensors"])
        assert np.array_equal(
            run.load(name, {"w": np.zeros_like(weights["w"])}).model["w"], weights["w"]
        )
    assert kills > 0
