"""A rank that saves or loads as each line of its input says, and prints the outcome."""

import sys
import warnings

import numpy as np

import tiepoint

warnings.simplefilter("always", tiepoint.CheckpointWarning)
target, rank, world_size, coordinator = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4]
whole = np.arange(12_000_000, dtype=np.int64).reshape(-1, 1200)
width = whole.shape[1] // world_size
columns = whole[:, rank * width : (rank + 1) * width]
options = {"rank": rank, "world_size": world_size, "coordinator": coordinator or None}

with tiepoint.Checkpointer(target, timeout=20, **options) as ckpt:
    print("joined", flush=True)
    for verb, name, kind in map(str.split, sys.stdin):
        own = whole if kind == "replica" else columns
        memory = own if verb == "save" else np.zeros_like(own)
        model = {"w": tiepoint.Shard(memory, whole.shape, (0, 0 if own is whole else rank * width))}
        try:
            getattr(ckpt, verb)(name, model)
            print("ok" if np.array_equal(memory, own) else "wrong bytes", flush=True)
        except tiepoint.Error as error:
            print(repr(error), flush=True)
