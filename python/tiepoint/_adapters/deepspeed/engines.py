"""DeepSpeed's engines, and where ZeRO keeps each parameter's pieces."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import deepspeed
import torch

from tiepoint._adapters.torch import tensors as torch_tensors
from tiepoint._adapters.torch.modules import Modules
from tiepoint._adapters.torch.stages import Stage
from tiepoint._adapters.transformers.peft_models import Adapted
from tiepoint._adapters.transformers.pretrained import Pretrained, class_for
from tiepoint._core import versions as _versions
from tiepoint._core.layout import Layout, Piece
from tiepoint._errors import UsageError
from tiepoint._shard import Shape, Shard

_versions.require(deepspeed)


class Fragment(NamedTuple):
    """`length` elements of a parameter from `start`, which lie at `at` in a Partition."""

    parameter: Any
    shape: Shape
    start: int
    at: int
    length: int

    def within(self, flat: torch.Tensor) -> torch.Tensor:
        return flat.detach()[self.at : self.at + self.length]

    def layout(self, flat: torch.Tensor) -> Layout:
        piece = Piece(self.within(flat), (0,) * len(self.shape), self.shape, self.start)
        dtype = torch_tensors.dtype_name(flat.dtype)
        return Layout(dtype, self.shape, [piece] if self.length else [])


class Partition(NamedTuple):
    """This rank's share of some parameters, which the inner optimizer steps as one tensor."""

    master: torch.Tensor
    weights: torch.Tensor  # the same elements as the model holds them
    group: dict[str, Any]
    fragments: list[Fragment]  # of all those parameters, empty where they lie on other ranks


class Engine(Modules):
    """An engine's module. Under stage 3 its parameters are placeholders, and Shards replace them.

    Attributes:
        loaded_masters: The ids of the parameters whose master weights a load fills.
    """

    def __init__(self, engine: Any, stages: list[Stage]) -> None:
        super().__init__(stages)
        self.engine = engine
        self.loaded_masters: set[int] = set()
        self._find_shards()

    def _find_shards(self) -> None:
        self._partitioned = {id(t): t for t in self.tensors.values() if hasattr(t, "ds_id")}
        self.names_of = {id(self.tensors[group[0]]): group for group in self.groups()}
        for key, parameter in self._partitioned.items():
            self.tensors.update(dict.fromkeys(self.names_of[key], _shard_of(parameter)))
        # Data parallelism is the only kind that `describe` lets through.
        self.replicas, self.replica_group = set(self.tensors), 0

    def is_wrapped(self) -> bool:
        return True

    def rewritten_by_forward(self) -> None:
        return None

    def _entry(self, stage: Any, key: str) -> Any:
        entry = super()._entry(stage, key)
        return stage.state_dict[key] if isinstance(entry, Shard) else entry

    def finish_load(self) -> None:
        super().finish_load()
        optimizer = self.engine.optimizer
        # The next step would put the old weights back from their masters.
        if is_zero(optimizer):
            for partition in partitions(optimizer):
                for fragment in partition.fragments:
                    if id(fragment.parameter) not in self.loaded_masters:
                        fragment.within(partition.master).copy_(fragment.within(partition.weights))
        elif hasattr(optimizer, "refresh_fp32_params"):
            optimizer.refresh_fp32_params()
        if self._partitioned:
            # Stage 3 keeps gathered copies of the small parameters.
            getattr(optimizer, "parameter_offload", optimizer).partition_all_parameters()
            for parameter in self._partitioned.values():
                parameter.ds_secondary_tensor = None
            if is_zero(optimizer):
                optimizer.checkpoint_event_epilogue()


class _PretrainedEngine(Engine, Pretrained):
    pass


class _AdaptedEngine(Engine, Adapted):
    def fit_to(
        self, part: str, stored: Mapping[str, Mapping[str, Any]], values: Collection[str]
    ) -> None:
        super().fit_to(part, stored, values)
        self._find_shards()


def describe(engine: Any) -> Engine:
    for is_used, what in (
        (engine.pipeline_parallelism, "pipeline parallelism"),
        (engine.mp_world_size > 1 or engine.autotp_size() > 1, "tensor parallelism"),
        (engine.has_moe_layers, "expert parallelism"),
        (engine.zero_nvme_offload_optimizer(), "NVMe offloading"),
    ):
        if is_used:
            raise _unsupported(what)
    stages = [Stage(engine.module)]
    kinds = {Modules: Engine, Pretrained: _PretrainedEngine, Adapted: _AdaptedEngine}
    return kinds[class_for(stages)](engine, stages)


def _unsupported(what: str) -> UsageError:
    return UsageError(f"DeepSpeed's {what} is not supported; use the engine's save_checkpoint")


def _shard_of(parameter: Any) -> Shard:
    local = parameter.ds_tensor
    if local.final_location == "nvme":
        raise _unsupported("NVMe offloading")
    if local.dtype != parameter.dtype:
        raise _unsupported("quantization of frozen weights")
    rank = torch.distributed.get_rank(parameter.ds_process_group)
    return Shard.flat(local.detach(), parameter.ds_shape, rank * local.numel())


def is_zero(optimizer: Any) -> bool:
    return isinstance(optimizer, deepspeed.runtime.base_optimizer.ZeROOptimizer)


def partitions(optimizer: Any) -> list[Partition]:
    if hasattr(optimizer, "fp32_partitioned_groups_flat"):
        return list(_of_each_parameter(optimizer))
    # The parameters' own `_hp_mapping` is wrong under round_robin_gradients.
    if hasattr(optimizer, "round_robin_bit16_groups"):
        members, offsets = optimizer.round_robin_bit16_groups, optimizer.round_robin_bit16_offsets
        weights = optimizer.parallel_partitioned_bit16_groups
    else:
        # Stage 1 in bf16, with gradients in fp32.
        members, weights = optimizer.bf16_groups, optimizer.bf16_partitioned_groups
        offsets = [[0, *itertools.accumulate(p.numel() for p in group)] for group in members]
    result = []
    for index, group in enumerate(optimizer.optimizer.param_groups):
        (master,) = group["params"]
        rank = torch.distributed.get_rank(optimizer.real_dp_process_group[index])
        first, fragments = rank * len(master), []
        for parameter, offset in zip(members[index], offsets[index], strict=False):
            begin = max(offset, first)
            length = max(min(offset + parameter.numel(), first + len(master)) - begin, 0)
            shape = tuple(parameter.shape)
            fragments.append(Fragment(parameter, shape, begin - offset, begin - first, length))
        result.append(Partition(master, weights[index][rank], group, fragments))
    return result


def _of_each_parameter(optimizer: Any) -> Iterator[Partition]:
    """Stage 3 cuts each parameter by itself, and lays a rank's pieces end to end."""
    for index, master in enumerate(optimizer.fp32_partitioned_groups_flat):
        at, fragments = 0, []
        for parameter in optimizer.fp16_groups[index]:
            shard = _shard_of(parameter)
            length = len(shard.local)
            fragments.append(Fragment(parameter, shard.shape, shard.start or 0, at, length))
            at += length
        group = optimizer.optimizer.param_groups[optimizer.sub_group_to_group_id[index]]
        yield Partition(master, optimizer.fp16_partitioned_groups_flat[index], group, fragments)
