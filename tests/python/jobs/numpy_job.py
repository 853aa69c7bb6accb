"""Saves and loads under whatever launched it, with torch and MPI out of reach."""

import sys

if "--with-torch" not in sys.argv:
    sys.modules.update(torch=None, mpi4py=None)

import numpy as np

import tiepoint

target, world_size = sys.argv[1], int(sys.argv[2])
whole = np.arange(world_size * 2.0).reshape(world_size, 2)
# The second job must not take anything of the first for its own.
for name in ("first", "second"):
    with tiepoint.Checkpointer(target, timeout=60) as ckpt:
        assert ckpt.world_size == world_size
        row = tiepoint.Shard(whole[ckpt.rank : ckpt.rank + 1], whole.shape, (ckpt.rank, 0))
        ckpt.save_async(name, {"w": row}, extra={"rank": tiepoint.PerRank(ckpt.rank)})
        loaded = ckpt.load()
        assert loaded.info.name == name and loaded.extra["rank"].value == ckpt.rank
        assert loaded.model["w"].tolist() == whole.tolist()
