"""torchao's and bitsandbytes' quantized weights and optimizer state."""

import bitsandbytes as bnb
import pytest
import torch
import torch.distributed as dist
import torchao.optim
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import Shard
from torchao.float8 import Float8LinearConfig, convert_to_float8_training
from torchao.quantization import to_nf4

import tiepoint
from checks import assert_same, on_disk
from ranks import in_processes
from training import whole_weights

KINDS = ["AdamW8bit", "AdamW4bit", "AdamWFp8"]


def layer(seed=0):
    torch.manual_seed(seed)
    return nn.Linear(128, 192)


def sharded(model, **options):
    return fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)), **options)


def steps(model, optimizer):
    # Compiling the step would take minutes. All ranks have the same data, and so equal gradients.
    with torch.compiler.set_stance("force_eager"):
        for seed in range(2):
            data = torch.rand(2, 128, generator=torch.Generator().manual_seed(seed))
            model(data).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    return whole_weights(model)


def save_then_go_on(folder, kind, axis=0):
    model = sharded(layer(), shard_placement_fn=lambda p: Shard(min(axis, p.ndim - 1)))
    optimizer = getattr(torchao.optim, kind)(model.parameters())
    steps(model, optimizer)
    with tiepoint.Checkpointer(folder) as ckpt:
        ckpt.save("a", model, optimizer=optimizer)
    return steps(model, optimizer)


def resume(folder, kind, axis=0):
    model = layer(1)
    if dist.is_initialized():
        sharded(model, shard_placement_fn=lambda p: Shard(min(axis, p.ndim - 1)))
    optimizer = getattr(torchao.optim, kind)(model.parameters())
    tiepoint.open(folder).load("a", model, optimizer=optimizer)
    return steps(model, optimizer)


@pytest.mark.parametrize("kind", KINDS)
def test_state_that_is_cut_between_blocks_resumes_on_other_ranks(folder, kind):
    expected = in_processes(2, save_then_go_on, folder, kind)[0]
    assert_same(in_processes(4, resume, folder, kind)[0], expected)
    assert_same(resume(folder, kind), expected)
    with pytest.raises(AssertionError, match="'weight'.*blocks cannot be cut"):
        in_processes(2, resume, folder, kind, 1)


def test_state_that_is_cut_across_blocks_resumes_only_on_its_own_layout(folder):
    expected = in_processes(2, save_then_go_on, folder, "AdamW8bit", 1)[0]
    assert_same(in_processes(2, resume, folder, "AdamW8bit", 1)[0], expected)
    with pytest.raises(tiepoint.LayoutError, match="blocks cannot be cut"):
        resume(folder, "AdamW8bit")


def save_and_load_float8(folder):
    def build(seed):
        config = Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
        return sharded(convert_to_float8_training(nn.Sequential(layer(seed)), config=config))

    with tiepoint.Checkpointer(folder) as ckpt:
        info = ckpt.save("a", build(0))
        ckpt.load("a", model := build(1))
    assert_same(model[0].weight.to_local()._tensor, layer().weight.chunk(2)[dist.get_rank()])
    return info


def test_float8_training_stores_plain_weights(folder):
    info = in_processes(2, save_and_load_float8, folder)[0]
    assert_same(on_disk(info), dict(nn.Sequential(layer()).state_dict()))


def with_nf4(seed):
    model = layer(seed)
    model.weight = nn.Parameter(to_nf4(model.weight.detach(), 64, 32), requires_grad=False)
    return model


def test_nf4_weights_resume(ckpt):
    model, fresh = with_nf4(0), with_nf4(1)
    ckpt.save("a", model, optimizer=torch.optim.AdamW(model.parameters()))
    ckpt.load("a", fresh, optimizer=torch.optim.AdamW(fresh.parameters()))
    assert_same(fresh.weight.get_original_weight(), model.weight.get_original_weight())


def test_bitsandbytes_8_bit_adam_resumes(ckpt):
    model, fresh = layer(), layer(1)
    optimizer, other = (bnb.optim.Adam8bit(m.parameters()) for m in (model, fresh))
    steps(model, optimizer)
    ckpt.save("a", model, optimizer=optimizer)
    ckpt.load("a", fresh, optimizer=other)
    assert_same(steps(fresh, other), steps(model, optimizer))


def use_bitsandbytes_under_fsdp1(folder):
    def build(seed):
        cpu = torch.device("cpu")
        model = FullyShardedDataParallel(layer(seed), device_id=cpu, use_orig_params=True)
        return model, bnb.optim.Adam8bit(model.parameters())

    (model, optimizer), (fresh, other) = build(0), build(1)
    steps(model, optimizer)
    with tiepoint.Checkpointer(folder) as ckpt:
        with pytest.raises(tiepoint.Error, match="which FSDP1 cuts anywhere"):
            ckpt.load("a", fresh, optimizer=other)
        ckpt.save("b", model, optimizer=optimizer)
        ckpt.load("b", fresh, optimizer=other)
    assert_same(steps(fresh, other), steps(model, optimizer))


def test_bitsandbytes_resumes_under_fsdp1_only_on_its_own_layout(ckpt, folder):
    model = layer()
    steps(model, optimizer := bnb.optim.Adam8bit(model.parameters()))
    ckpt.save("a", model, optimizer=optimizer)
    in_processes(2, use_bitsandbytes_under_fsdp1, folder)
    with pytest.raises(tiepoint.LayoutError, match="differs between the 2 ranks"):
        ckpt.load("b", model, optimizer=optimizer)


def test_an_offset_that_linear4bit_does_not_take_is_an_error(ckpt):
    def build(seed):
        torch.manual_seed(seed)
        return bnb.nn.Linear4bit(128, 192, compress_statistics=True).to("cpu")

    ckpt.save("a", build(0))
    ckpt.load("a", build(0))
    with pytest.raises(tiepoint.Error, match="quant_state"):
        ckpt.load("a", build(1))
