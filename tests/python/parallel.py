"""The ways to spread models.Tied over ranks, and PyTorch's own ways to gather it again."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.fsdp.wrap import CustomPolicy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from models import Tied


def _fully_shard(model, mesh):
    fully_shard(model.up, mesh=mesh)
    fully_shard(model, mesh=mesh)
    assert all(isinstance(parameter, DTensor) for parameter in model.parameters())


def _tensor_parallel(model, mesh):
    parallelize_module(model, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    assert isinstance(model.up.weight, DTensor)


def build(layout, seed, device="cpu"):
    """A model, its optimizer, and the seed of this rank's data."""
    rank, world_size = dist.get_rank(), dist.get_world_size()
    with torch.device(device):
        model = Tied(seed)
    data = rank
    if layout in ("ddp", "zero"):
        model.up = torch.compile(model.up, backend="eager")
        model = DistributedDataParallel(model, find_unused_parameters=True)
    elif layout == "fsdp2":
        _fully_shard(model, init_device_mesh("cpu", (world_size,)))
    elif layout == "hsdp":
        _fully_shard(model, init_device_mesh("cpu", (2, 2), mesh_dim_names=("replica", "shard")))
    elif layout == "tp":
        _tensor_parallel(model, init_device_mesh("cpu", (world_size,)))
        data = 0
    elif layout == "fsdp2_tp":
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
        _tensor_parallel(model, mesh["tensor"])
        _fully_shard(model, mesh["data"])
        assert type(model.up.weight.placements[0]).__name__ == "_StridedShard"
        data = rank // 2
    elif layout.startswith("fsdp1"):
        up = model.up
        model = FullyShardedDataParallel(
            model,
            auto_wrap_policy=CustomPolicy(lambda module: module is up),
            device_id=torch.device("cpu"),
            use_orig_params=layout != "fsdp1_flat",
            sharding_strategy=ShardingStrategy["NO_SHARD" if "whole" in layout else "FULL_SHARD"],
        )
    else:
        assert layout == "plain"
        data = 0
    rate = 0.01 * (seed + 1)
    if layout == "zero":
        return model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=rate), data
    return model, torch.optim.AdamW(model.parameters(), lr=rate), data


def _whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def _plain(name):
    return name.removeprefix("module.").replace("_orig_mod.", "")


def _joined_pieces(model, optimizer, whole_weights):
    """On the CPU, FSDP's own gather returns one buffer for both of Adam's moments."""
    own = {
        name.replace("_fsdp_wrapped_module.", ""): optimizer.state.get(parameter)
        for name, parameter in model.named_parameters()
        if parameter.numel()
    }
    ranks = [own]
    if model.sharding_strategy is not ShardingStrategy.NO_SHARD:
        ranks = [None] * dist.get_world_size()
        dist.all_gather_object(ranks, own)
    states = {}
    for name, weight in whole_weights.items():
        if pieces := [rank[name] for rank in ranks if rank.get(name)]:
            (step,) = {piece["step"].item() for piece in pieces}
            states[name] = {"step": torch.tensor(step)} | {
                key: torch.cat([piece[key] for piece in pieces]).view(weight.shape)
                for key in ("exp_avg", "exp_avg_sq")
            }
    return states


def gathered(model, optimizer):
    """Whole weights, optimizer state by name, and the learning rate. Tiepoint has no part in it."""
    state_dict = model.state_dict()
    if isinstance(model, FullyShardedDataParallel) and model._use_orig_params:
        states = _joined_pieces(model, optimizer, state_dict)
    elif isinstance(model, FullyShardedDataParallel):
        states = FullyShardedDataParallel.full_optim_state_dict(model, optimizer, rank0_only=False)
        states = states["state"]
    else:
        names = [name for name, _ in model.named_parameters()]
        if isinstance(optimizer, ZeroRedundancyOptimizer):
            for rank in range(dist.get_world_size()):
                optimizer.consolidate_state_dict(to=rank)
                if rank == dist.get_rank():
                    indexed = optimizer.state_dict()["state"]
        else:
            indexed = optimizer.state_dict()["state"]
        states = {names[index]: indexed[index] for index in sorted(indexed)}
    return {
        "weights": {_plain(name): _whole(tensor) for name, tensor in state_dict.items()},
        "state": {
            _plain(name): {key: _whole(value) for key, value in state.items()}
            for name, state in states.items()
            if state
        },
        "lr": optimizer.param_groups[0]["lr"],
    }
