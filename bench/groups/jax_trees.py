"""A tree of JAX's with its AdamW state, on the CPU devices of one process, beside Orbax."""

from __future__ import annotations

import os
import pickle
import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import tiepoint
from bench import machine, shapes
from bench.results import Row, Times, fastest
from bench.settings import Settings


def _sharding(mesh_shape: tuple[int, ...], leaf: Any) -> Any:
    """Each axis of the mesh cuts one of the array's."""
    names = "xy"[: len(mesh_shape)]
    mesh = jax.make_mesh(mesh_shape, tuple(names), (AxisType.Auto,) * len(names))
    return NamedSharding(mesh, PartitionSpec(*names[: leaf.ndim]))


def _state(size: float) -> dict[str, Any]:
    random = np.random.default_rng(0)
    params = {
        name: np.zeros(shape, np.float32) for name, shape in shapes.narrow_llama(size).items()
    }
    described = {"params": params, "opt": jax.eval_shape(optax.adamw(1e-3).init, params)}

    def filled(leaf: Any) -> Any:
        values = random.random(leaf.shape, np.float32).astype(leaf.dtype)
        return jax.device_put(values, _sharding((shapes.RANKS,), leaf))

    state: dict[str, Any] = jax.tree.map(filled, described)
    return state


def _seconds(work: Callable[[], Any]) -> float:
    start = time.monotonic()
    result = jax.block_until_ready(work())
    seconds = time.monotonic() - start
    del result
    return seconds


def _direct_reads(folder: Path, threads: int) -> float:
    return sum(
        machine.limit("read", path.stat().st_size, threads, f"--path={path}")
        for path in folder.rglob("*.safetensors")
    )


def _check(found: Any, state: Any) -> None:
    if not jax.tree.all(jax.tree.map(np.array_equal, found, state)):
        raise AssertionError("the loaded tree differs from the saved one")


def rows(settings: Settings) -> list[Row]:
    state, ours, theirs = _state(settings.size), settings.folder / "run", settings.folder / "peer"
    like = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=_sharding((2, 2), a)), state
    )
    restoring = ocp.args.PyTreeRestore(like, ocp.checkpoint_utils.construct_restore_args(like))
    with (
        tiepoint.Checkpointer(ours) as ckpt,
        ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_compression=False)) as peer,
    ):

        def load() -> Any:
            found = ckpt.load("timed", like["params"], extra={"opt": like["opt"]})
            return {"params": found.model, "opt": found.extra["opt"]}

        contenders: dict[Path, tuple[Callable[[], Any], Callable[[], Any]]] = {
            ours / "timed": (
                lambda: ckpt.save("timed", state["params"], extra={"opt": state["opt"]}),
                load,
            )
        }
        if settings.peers:
            contenders[theirs] = (
                lambda: peer.save(theirs, state),
                lambda: peer.restore(theirs, args=restoring),
            )
        saves: dict[Path, Times] = {ours / "timed": [], theirs: []}
        loads: dict[Path, Times] = {ours / "timed": [], theirs: []}
        reads: dict[int, Times] = {2: [], 8: []}
        for run in range(settings.runs + 1):
            for folder, (save, restore) in contenders.items():
                saves[folder].append(_seconds(save))
                os.sync()
                machine.evict(folder)
                loads[folder].append(_seconds(restore))
                if folder != theirs:
                    for threads, times in reads.items():
                        times.append(_direct_reads(folder, threads))
                if run == 0:
                    _check(restore(), state)
                shutil.rmtree(folder)
                os.sync()
    size = {"GB": round(sum(leaf.nbytes for leaf in jax.tree.leaves(state)) / 1e9, 2)}
    return [
        Row("save_jax", saves[ours / "timed"], saves[theirs], details=size),
        Row("load_jax", loads[ours / "timed"], loads[theirs], fastest(*reads.values())),
    ]


if __name__ == "__main__":
    exchange = Path(sys.argv[1])
    exchange.write_bytes(pickle.dumps(rows(pickle.loads(exchange.read_bytes()))))
