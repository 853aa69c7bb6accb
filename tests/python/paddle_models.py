"""A small Paddle model, and a way to run a function on ranks that Paddle's launcher starts."""

import collections
import os
import pickle
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import paddle

from ranks import command

TESTS = Path(__file__).parent
VOCABULARY = 37


class Tied(paddle.nn.Layer):
    def __init__(self, seed=0):
        super().__init__()
        paddle.seed(seed)
        self.embed = paddle.nn.Embedding(VOCABULARY, 6)
        self.up = paddle.nn.Linear(6, 6)
        self.head = paddle.nn.Layer()
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.up(self.embed(tokens)).tanh() @ self.head.weight.T


def tokens(seed):
    return paddle.to_tensor(np.random.default_rng(seed).integers(3, VOCABULARY, (2, 5)))


def adamw(model, rate=0.01, **options):
    return paddle.optimizer.AdamW(rate, parameters=model.parameters(), **options)


def train(model, optimizer, steps):
    for step in steps:
        output = model(tokens(step))
        (output[0] if isinstance(output, tuple) else output).square().mean().backward()
        optimizer.step()
        optimizer.clear_grad()


def exact(value):
    """What compares equal only if the dtypes, shapes and bits do."""
    if isinstance(value, paddle.nn.Layer):
        value = value.state_dict()
    if isinstance(value, paddle.Tensor):
        return str(value.dtype), value.shape, value.numpy().tobytes()
    return {key: exact(entry) for key, entry in value.items()}


def state_by_name(model, optimizer):
    """The optimizer's state_dict, under names that are the same in every process."""
    state = dict(optimizer.state_dict())
    state.pop("LR_Scheduler", None)
    state |= {f"{name}_master": t for name, t in state.pop("master_weights", {}).items()}
    return {
        name + key.removeprefix(parameter.name): exact(tensor)
        for name, parameter in model.named_parameters()
        for key, tensor in state.items()
        if key.startswith(parameter.name + "_")
    }


def fill_state(optimizer, seed):
    """Paddle cannot step bf16 parameters on a CPU, so their state gets random values."""
    block = paddle.base.framework.default_main_program().global_block()
    optimizer._create_accumulators(block, optimizer._parameter_list)
    state, generator = dict(optimizer.state_dict()), np.random.default_rng(seed)
    for tensor in (*state.pop("master_weights", {}).values(), *state.values()):
        tensor.set_value(generator.random(tensor.shape, np.float32))


def allow_fleet_on_the_cpu():
    """Fused buffers know only a GPU's alignment. Paddle's gloo cannot reduce and scatter, and its
    groups share their keys in the store, so that making a second one can hang."""
    from paddle.distributed.communication.group import Group
    from paddle.distributed.fleet.meta_optimizers.dygraph_optimizer import (
        dygraph_sharding_optimizer as sharding,
    )
    from paddle.distributed.fleet.utils import tensor_fusion_helper

    vars(tensor_fusion_helper)["__current_device_type__"] = "gpu"

    def new_group(ranks, **_):
        world = paddle.distributed.get_group()
        if len(ranks) == world.nranks:
            return world
        return Group(0 if ranks == [world.rank] else -1, 1 + ranks[0], ranks)

    def reduce_gradients(optimizer, *_):
        """Every rank sees the same batch, and so has the mean already."""
        for buffer in getattr(optimizer, "_comm_buffer_list", ()):
            for view in buffer._sharding_param_grad_view.values():
                end = view._index + view._param._numel()
                paddle.assign(
                    view._param.grad.flatten(), view._grad_buffer._slice(view._index, end)
                )

    paddle.distributed.new_group = new_group
    sharding.DygraphShardingOptimizer.reduce_gradients = reduce_gradients
    sharding.DygraphShardingOptimizerV2.reduce_gradients = reduce_gradients


def send_through_files(folder):
    """Paddle's gloo times out on the point-to-point calls of PaddleNLP's saver."""
    rank, counts = paddle.distributed.get_rank(), collections.Counter()

    def next_file(*ends):
        counts[ends] += 1
        return Path(folder, f"{ends}-{counts[ends]}")

    def send(tensor, dst):
        (path := next_file(rank, dst)).with_suffix(".new").write_bytes(pickle.dumps(tensor.numpy()))
        path.with_suffix(".new").rename(path)

    def recv(tensor, src):
        path, deadline = next_file(src, rank), time.monotonic() + 30
        while not path.exists() and time.monotonic() < deadline:
            time.sleep(0.01)
        tensor.set_value(pickle.loads(path.read_bytes()))

    paddle.distributed.stream.send, paddle.distributed.stream.recv = send, recv


def launched(world_size, body, *arguments):
    """Returns body(*arguments) of each rank."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "call").write_bytes(pickle.dumps((body, arguments)))
        launcher = [sys.executable, "-m", "paddle.distributed.launch", "--host=127.0.0.1"]
        options = [f"--nproc_per_node={world_size}", f"--log_dir={folder}"]
        paths = [TESTS, TESTS / "slow", os.environ["PYTHONPATH"]]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
        command(*launcher, *options, TESTS / "jobs" / "paddle_job.py", folder, env=environment)
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(world_size)]
