"""A rank that evaluates each line of its input, and prints the outcome. It runs on any release."""

import json
import sys
import warnings

import numpy as np

import tiepoint

rank, world_size, rows = map(int, sys.argv[1:])
ckpt = None


def join(target, **options):
    global ckpt
    ckpt = tiepoint.Checkpointer(target, rank=rank, world_size=world_size, timeout=20, **options)


def columns(step):
    whole = np.arange(rows * 1200, dtype=np.int64).reshape(rows, 1200) + step
    own = np.split(whole, world_size, axis=1)[rank].copy()
    return own, {"w": tiepoint.Shard(own, whole.shape, (0, rank * own.shape[1]))}


def save(name, step=0, how="save", **options):
    extra = {"cursor": tiepoint.PerRank([step, rank])}
    getattr(ckpt, how)(name, columns(step)[1], extra=extra, step=step, **options)


def load(name="latest", **options):
    """Returns the step, having checked all that was saved with it."""
    own, model = columns(-1)
    cursor = tiepoint.PerRank(None)
    step = ckpt.load(name, model, extra={"cursor": cursor}, **options).info.step
    assert np.array_equal(own, columns(step)[0])
    assert cursor.value == [step, rank]
    return step


def train(until):
    """Resumes, saves after each step of Adam, and returns the weights."""
    import torch

    torch.manual_seed(0)
    model = torch.nn.Linear(3, 2)
    optimizer = torch.optim.Adam(model.parameters())
    cursor, done = tiepoint.PerRank(None), 0
    if ckpt.latest():
        done = ckpt.load("latest", model, optimizer=optimizer, extra={"cursor": cursor}).info.step
        assert cursor.value == [done, rank]
    for step in range(done + 1, until + 1):
        optimizer.zero_grad()
        model(torch.full((3,), float(step))).square().sum().backward()
        optimizer.step()
        extra = {"cursor": tiepoint.PerRank([step, rank])}
        ckpt.save(f"step-{step}", model, optimizer=optimizer, extra=extra, step=step)
    return model.weight.tolist()


def names():
    return [info.name for info in ckpt.list()]


for line in sys.stdin:
    value = error = None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", tiepoint.CheckpointWarning)
        try:
            value = eval(line)
        except tiepoint.Error as failure:
            error = str(failure)
    print(json.dumps([value, error, [str(one.message) for one in caught]]), flush=True)
