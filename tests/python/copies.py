"""Takes a checkpoint from store to store."""

import itertools
from pathlib import Path

import torch

import tiepoint
from checks import assert_same, weights
from models import tiny, tokens
from ranks import command, on_threads


def files_of(folder):
    paths = (path for path in Path(folder).rglob("*") if path.is_file())
    return {p.relative_to(folder): p.read_bytes() for p in paths if p.name != "tiepoint.json"}


def step(model, optimizer):
    model(tokens(0), labels=tokens(0)).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def assert_travels(*targets):
    """The first and the last are folders. It resumes at each place."""
    model = tiny("mixtral")
    step(model, optimizer := torch.optim.AdamW(model.parameters()))

    def save(ckpt):
        extra = {"own": tiepoint.PerRank(f"of {ckpt.rank}"), "large": torch.arange(3_000_001)}
        return ckpt.save("a", model, optimizer=optimizer, extra=extra, step=1, metrics={"loss": 2})

    saved = on_threads(targets[0], 2, save)[0]
    step(model, optimizer)
    for source, target in itertools.pairwise(targets):
        command("tiepoint", "cp", f"{source}/latest", target)
        other, own = tiny("mixtral", seed=1), tiepoint.PerRank(None, on_resize="keep")
        fresh = torch.optim.AdamW(other.parameters())
        with tiepoint.Checkpointer(target) as ckpt:
            info = ckpt.load("latest", other, optimizer=fresh, extra={"own": own}).info
        step(other, fresh)
        assert_same(weights(other), weights(model))
        assert dict(own.saved) == {0: "of 0", 1: "of 1"}
        kept = ("name", "step", "metrics", "time", "world_size", "ties", "size", "nan")
        assert [getattr(info, key) for key in kept] == [getattr(saved, key) for key in kept]
    assert files_of(info.path) == files_of(saved.path)
