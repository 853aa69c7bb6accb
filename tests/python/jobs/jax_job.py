"""One process of a job that trains a module of Flax NNX with AdamW, and prints its result."""

import argparse
import hashlib
import json
import os
import signal

import jax
import numpy as np
import optax
from flax import nnx
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import tiepoint

parser = argparse.ArgumentParser()
parser.add_argument("target")
for name in ("port", "process", "processes", "devices", "steps", "kill-in", "axis"):
    parser.add_argument(f"--{name}", type=int, default=0)
arguments = parser.parse_args()

jax.config.update("jax_num_cpu_devices", arguments.devices)
jax.config.update("jax_cpu_collectives_implementation", "gloo")
address = f"127.0.0.1:{arguments.port}"
jax.distributed.initialize(
    address,
    arguments.processes,
    arguments.process,
    cluster_detection_method="deactivate",
    coordinator_bind_address=address,
)
mesh = jax.make_mesh((jax.device_count(),), ("all",), (AxisType.Auto,))


class Net(nnx.Module):
    def __init__(self, rngs):
        self.first = nnx.Linear(12, 24, rngs=rngs)
        self.dropout = nnx.Dropout(0.25, rngs=rngs)
        self.second = nnx.Linear(24, 12, rngs=rngs)

    def __call__(self, x):
        return self.second(self.dropout(nnx.relu(self.first(x))))


def placed(array):
    spec = PartitionSpec(*[None] * arguments.axis, "all") if array.ndim == 2 else PartitionSpec()
    return jax.lax.with_sharding_constraint(array, NamedSharding(mesh, spec))


@nnx.jit
def build():
    model = Net(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adamw(optax.linear_schedule(0.1, 0, 20)), wrt=nnx.Param)
    for one in (model, optimizer):
        nnx.update(one, jax.tree.map(placed, nnx.state(one)))
    return model, optimizer, placed(jax.random.key(1, impl="rbg"))


@nnx.jit(donate_argnums=(0, 1))
def train(model, optimizer, key):
    key, used = jax.random.split(key)
    x = jax.random.normal(used, (12, 12))
    optimizer.update(model, nnx.grad(lambda m: ((m(x) - x) ** 2).mean())(model))
    for one in (model, optimizer):
        nnx.update(one, jax.tree.map(placed, nnx.state(one)))
    return placed(key)


def digest(tree):
    def whole(array):
        is_key = jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
        bare = jax.random.key_data(array) if is_key else array
        return np.asarray(
            jax.jit(lambda x: x, out_shardings=NamedSharding(mesh, PartitionSpec()))(bare)
        )

    return hashlib.sha256(b"".join(whole(a).tobytes() for a in jax.tree.leaves(tree))).hexdigest()


model, optimizer, key = build()
extra, steps = {"key": key}, []
with tiepoint.Checkpointer(arguments.target, save_every=3, rescue=True, timeout=60) as ckpt:
    assert (ckpt.rank, ckpt.world_size) == (arguments.process, arguments.processes)
    for step in ckpt.steps(arguments.steps, model, optimizer=optimizer, extra=extra):
        extra["key"] = jax.block_until_ready(train(model, optimizer, extra["key"]))
        steps.append(step)
        if step == arguments.kill_in:
            os.kill(os.getpid(), signal.SIGKILL)
state = digest([nnx.state(model), nnx.state(optimizer), extra])
shard = model.first.kernel.get_raw_value().addressable_shards[0].data.shape
print("result:", json.dumps({"steps": steps, "state": state, "shard": shard}))
