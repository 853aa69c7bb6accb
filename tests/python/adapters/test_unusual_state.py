"""Modules, tensors and optimizers that hold more than plain parameters of a fixed size."""

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings, strategies as st
from torch import nn
from torch.ao.quantization import PerChannelMinMaxObserver
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard
from torch.testing._internal.two_tensor import TwoTensor

import tiepoint
from checks import assert_same, numbered, on_disk, weights
from ranks import in_processes, on_threads
from tiepoint._adapters.torch import dtensor, tensors


def test_the_rate_of_an_empty_group_resumes(ckpt):
    def build():
        model = nn.Linear(2, 2)
        optimizer = torch.optim.SGD([{"params": []}, {"params": model.parameters()}], lr=1.0)
        return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    model, optimizer, scheduler = build()
    optimizer.step()
    scheduler.step()
    ckpt.save("a", model, optimizer=optimizer)
    model, optimizer, _ = build()
    ckpt.load("a", model, optimizer=optimizer)
    assert [group["lr"] for group in optimizer.param_groups] == [0.5, 0.5]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_modules_that_size_themselves_load(ckpt):
    model, fresh = (nn.Sequential(nn.LazyLinear(3), PerChannelMinMaxObserver()) for _ in range(2))
    model(torch.rand(4, 5))
    ckpt.save("a", model)
    ckpt.load("a", fresh)
    assert_same(weights(fresh), weights(model))


class Keeping(nn.Module):
    """Its state_dict has a plain value, and a tensor that it makes anew each time."""

    def __init__(self, offset, *, takes_offset=True):
        super().__init__()
        self.mode, self.offset, self.takes_offset = f"mode {offset}", offset, takes_offset

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        destination.update(mode=self.mode, offset=torch.tensor(self.offset))

    def _load_from_state_dict(self, state_dict, *_):
        self.mode = state_dict["mode"]
        if self.takes_offset:
            self.offset = state_dict["offset"].item()


def test_what_a_state_dict_holds_beside_parameters_is_taken_or_named(ckpt):
    ckpt.save("a", Keeping(7))
    ckpt.load("a", fresh := Keeping(1))
    assert (fresh.mode, fresh.offset) == ("mode 7", 7)
    with pytest.raises(tiepoint.MismatchError, match="did not take 'offset'"):
        ckpt.load("a", Keeping(1, takes_offset=False))


class Pickling(nn.Module):
    """As TransformerEngine's modules do, whose pickles hold addresses."""

    def __init__(self, address):
        super().__init__()
        self.address = address

    def get_extra_state(self):
        return torch.tensor([self.address], dtype=torch.uint8)

    def set_extra_state(self, state):
        self.address = state.item()


def test_extra_state_of_bytes_may_differ_between_ranks(folder):
    on_threads(folder, 2, lambda ckpt: ckpt.save("a", Pickling(5 + ckpt.rank)))
    tiepoint.open(folder).load("a", fresh := Pickling(0))
    assert fresh.address == 5


def test_a_tensor_subclass_is_saved_through_its_inner_tensors(ckpt):
    def build(value):
        model = nn.Module()
        model.register_buffer("pair", TwoTensor(torch.full((2,), value), torch.full((2,), -value)))
        return model

    assert set(on_disk(ckpt.save("a", build(3.0)))) == {"pair.a", "pair.b"}
    ckpt.load("a", fresh := build(0.0))
    assert (fresh.pair.a.tolist(), fresh.pair.b.tolist()) == ([3, 3], [-3, -3])


def assert_placed(tensor, expected):
    """Each piece that the DTensor is said to have holds what `expected` has there."""
    pieces = tensors.layout_of(tensor, "it").pieces
    assert sum(piece.local.numel() for piece in pieces) == tensor.to_local().numel()
    for local, offset, size, *_ in pieces:
        where = tuple(slice(at, at + length) for at, length in zip(offset, size, strict=True))
        assert_same(local, expected[where], f"{tensor.placements} of {tuple(tensor.shape)}")


def check_packed_weights(folder):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    packed, whole = _StridedShard(0, split_factor=2), numbered(8, 3)
    assert_placed(distribute_tensor(whole, mesh, [packed, packed], src_data_rank=None), whole)
    model = nn.Linear(3, 8, bias=False)
    model.weight = nn.Parameter(
        distribute_tensor(whole, mesh["tensor"], [packed], src_data_rank=None)
    )
    fully_shard(model, mesh=mesh["data"])
    with tiepoint.Checkpointer(folder) as ckpt:
        assert_same(on_disk(ckpt.save("a", model.state_dict())), {"weight": whole})


def test_fsdp2_over_a_packed_gate_and_up(folder):
    in_processes(4, check_packed_weights, folder)


def check_random_placements():
    meshes = [init_device_mesh("cpu", shape) for shape in ((6,), (2, 3), (3, 2), (1, 2, 3))]

    @settings(derandomize=True, deadline=None, database=None, max_examples=150)
    @given(st.data())
    def check(data):
        mesh = data.draw(st.sampled_from(meshes))
        whole = numbered(*data.draw(st.lists(st.integers(1, 13), min_size=1, max_size=3)))
        axes = st.integers(0, whole.ndim - 1)
        plain = st.just(Replicate()) | axes.map(Shard)
        placements = [data.draw(plain) for _ in range(mesh.ndim)]
        # A strided shard is made by distribute_tensor, or records FSDP2's order, which is tested
        # with FSDP2 itself. The two agree where it is its axis's only cut.
        axis, factor = data.draw(axes), data.draw(st.integers(2, 3))
        if Shard(axis) not in placements:
            placements[-1] = _StridedShard(axis, split_factor=factor)
        assert_placed(distribute_tensor(whole, mesh, placements, src_data_rank=None), whole)

    check()


def test_pieces_are_where_dtensor_puts_them():
    in_processes(6, check_random_placements)


def load_offloaded(folder):
    with torch.device("meta"):
        model = nn.Linear(3, 4)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    fully_shard(model, mesh=mesh, offload_policy=CPUOffloadPolicy(pin_memory=False))
    assert len(dtensor.fsdp2_parameters(model)) == 2
    # There is no GPU here, so the mesh is only said to be on one.
    tensors.device_of = lambda tensor: torch.device("cuda")
    tiepoint.open(folder).load("a", model)
    return model.weight.to_local().device.type


def test_offloaded_parameters_on_the_meta_device_load_onto_the_cpu(ckpt, folder):
    ckpt.save("a", nn.Linear(3, 4))
    assert in_processes(1, load_offloaded, folder) == ["cpu"]
