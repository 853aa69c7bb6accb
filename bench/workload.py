"""The workloads as DTensors, and the checks of what became of them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import safe_open
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Shard, empty

from bench.shapes import EMBEDDING, HEAD, Shapes

State = dict[str, Any]
ROWS, COLUMNS = 0, -1


def _local_shape(shape: tuple[int, ...], axis: int, mesh: DeviceMesh) -> list[int]:
    local = list(shape)
    local[axis] //= mesh.size()
    return local


def _random(count: int) -> torch.Tensor:
    """Random bits, but for one of the exponent, so that all values are finite."""
    words = torch.empty(math.ceil(count / 4), dtype=torch.int64).random_()
    return words.view(torch.int16)[:count].bitwise_and_(~0x4000).view(torch.bfloat16)


def _distributed(local: torch.Tensor, axis: int, mesh: DeviceMesh) -> DTensor:
    return DTensor.from_local(local, mesh, [Shard(axis % local.dim())], run_check=False)


def sharded(shapes: Shapes, axis: int, mesh: DeviceMesh) -> State:
    state = {}
    for name, shape in shapes.items():
        local = _local_shape(shape, axis, mesh)
        state[name] = _distributed(_random(math.prod(local)).view(local), axis, mesh)
    return state


def overlapping(shapes: Shapes, mesh: DeviceMesh) -> State:
    """Row shards of a model that is larger than memory, as different views of one buffer."""
    local_shapes = {name: _local_shape(shape, ROWS, mesh) for name, shape in shapes.items()}
    span = max(map(math.prod, local_shapes.values()))
    buffer = _random(span + 32 * len(shapes))
    state, start = {}, 0
    for number, (name, local) in enumerate(local_shapes.items()):
        count = math.prod(local)
        if start + count > span:
            start = 0
        # Shifted by the number, so that no two are the same view, which would tie them.
        view = buffer[start + 32 * number :][:count].view(local)
        state[name] = _distributed(view, ROWS, mesh)
        start += count
    return state


def numbered(shapes: Shapes) -> State:
    """Row shards on any number of ranks, whose values follow from their place and from a step."""
    where: dict[str, Any] = {
        "device_mesh": init_device_mesh("cpu", (dist.get_world_size(),)),
        "placements": [Shard(ROWS)],
    }
    state = {name: empty(shape, dtype=torch.bfloat16, **where) for name, shape in shapes.items()}
    renumber(state, 0)
    return state


def _terms(state: State, step: int) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
    """Each shard's bits, and a term for its rows and its columns. Their sum is a finite value."""
    for number, tensor in enumerate(state.values()):
        bits = tensor.to_local().view(torch.int16)
        bits = bits.view(len(bits), -1)
        first = dist.get_rank() * math.ceil(len(tensor) / dist.get_world_size())
        rows = (torch.arange(first, first + len(bits)) * 31 + number * 131 + step) % 8191
        yield bits, rows.short()[:, None], (torch.arange(bits.shape[1]) * 17 % 8191).short()


def renumber(state: State, step: int) -> None:
    for bits, rows, columns in _terms(state, step):
        torch.add(rows, columns, out=bits)


def check_numbered(state: State, step: int) -> None:
    for name, (bits, rows, columns) in zip(state, _terms(state, step), strict=True):
        if not torch.equal(bits, rows + columns):
            raise AssertionError(f"{name} is not that of step {step}")


def with_head(state: State) -> State:
    """The peers get the state without it, as they would write a tied tensor twice."""
    return state | {HEAD: state[EMBEDDING]} if EMBEDDING in state else state


def mixture(size: float, mesh: DeviceMesh) -> torch.nn.Module:
    """A Qwen3 mixture whose 26 layers of 128 experts are published as 9,984 tensors."""
    import transformers

    config = transformers.Qwen3MoeConfig(
        vocab_size=1024,
        hidden_size=512,
        num_hidden_layers=26,
        num_attention_heads=4,
        moe_intermediate_size=max(round(232 * size), 1),
        num_experts=128,
    )
    with torch.device("meta"):
        model: torch.nn.Module = transformers.Qwen3MoeForCausalLM(config)
    state = sharded({name: tuple(t.shape) for name, t in model.state_dict().items()}, ROWS, mesh)
    model.load_state_dict(state, assign=True)
    return model


def with_adam(state: State) -> tuple[torch.nn.Module, torch.optim.Optimizer]:
    module = torch.nn.ParameterList(state.values())
    optimizer = torch.optim.AdamW(module.parameters())
    for parameter in module.parameters():
        parameter.grad = parameter.detach().clone()
    optimizer.step()
    optimizer.zero_grad()
    return module, optimizer


def training_passes(count: float) -> Callable[[], None]:
    """Keeps the cores busy and the ranks in step, as training does, without touching the state."""
    layer, batch = torch.nn.Linear(1024, 1024), torch.randn(1024, 1024)

    def run() -> None:
        for _ in range(max(round(count), 1)):
            layer(batch).square().mean().backward()
            dist.all_reduce(torch.ones(1024))

    return run


def check_file(folder: Path, state: State) -> None:
    """The safetensors library must find this rank's shards in the folder's files."""
    unseen = set(state)
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            for name in unseen.intersection(file.keys()):
                tensor = state[name]
                mesh, axis = tensor.device_mesh, tensor.placements[0].dim
                stored = file.get_tensor(name).chunk(mesh.size(), axis)[mesh.get_rank()]
                if not torch.equal(stored.view(torch.int16), tensor.to_local().view(torch.int16)):
                    raise AssertionError(f"{name} differs from {path}")
                unseen.remove(name)
    if unseen:
        raise AssertionError(f"{folder} lacks {sorted(unseen)[:3]}")
