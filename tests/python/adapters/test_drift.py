"""Replicas that differ cost neither the save nor the rescue, and each rank gets its own back.

The control is what torch.save of each rank's state_dict would hold.
"""

import contextlib
import json
import os
import signal
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._composable import replicate
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy
from torch.distributed.tensor import DTensor, Replicate, distribute_module, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import tiepoint
from checks import assert_same, on_disk, weights
from models import Tied, tiny, tokens
from parallel import build
from programs import differences, run
from ranks import in_processes, on_threads, torchrun

DRIFTED = pytest.mark.filterwarnings("ignore:the replicas of:tiepoint.CheckpointWarning")


def local(tensor):
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def held(model):
    return [local(tensor).clone() for tensor in (*model.parameters(), *model.buffers())]


def drift(tensor, by=1):
    local(tensor).view(-1)[-1:].view(torch.int32).add_(by)


def spread(layout, seed):
    if layout == "replicate":
        return replicate(Tied(seed))
    if layout == "replicate_used":
        model = replicate(Tied(seed))
        model(tokens(0))
        return model
    if layout == "hybrid":
        return FullyShardedDataParallel(
            Tied(seed),
            device_id=torch.device("cpu"),
            device_mesh=init_device_mesh("cpu", (2, 2), mesh_dim_names=("replica", "shard")),
            sharding_strategy=ShardingStrategy.HYBRID_SHARD,
        )
    if layout == "peft":
        import peft

        torch.manual_seed(seed)
        config = peft.LoraConfig(r=2, target_modules=["up"], init_lora_weights=False)
        model = peft.get_peft_model(Tied(), config)
        nn.init.normal_(model.base_model.model.up.lora_A.default.weight, mean=seed)
        return DistributedDataParallel(model)
    if layout == "published":
        return DistributedDataParallel(tiny("mixtral", seed))
    model = build(layout, seed)[0]
    if layout == "tp":
        distribute_module(model.norm, model.up.weight.device_mesh)
    return model


def is_declared(parameter, layout):
    if layout == "tp":
        return Replicate() in getattr(parameter, "placements", ())
    return parameter.requires_grad


def drift_and_resume(folder, layouts):
    for layout in layouts:
        model = spread(layout, seed=0)
        before = held(model)
        with tiepoint.Checkpointer(folder / layout) as ckpt:
            ckpt.save("equal", model)
            # The lowest holder of each piece keeps its bytes.
            by = dist.get_rank() // (2 if layout in ("hsdp", "hybrid") else 1)
            for parameter in model.parameters():
                if is_declared(parameter, layout):
                    drift(parameter, by)
            assert not by or not all(map(torch.equal, held(model), before))
            with warnings_of_rank_0("the replicas of '.* differ between ranks"):
                ckpt.save("drifted", model)
                ckpt.save_async("later", model).result()
            for name in ("drifted", "later"):
                loaded = ckpt.load(name, fresh := spread(layout, seed=1))
                assert not loaded.unexpected
                assert_same(held(fresh), held(model), layout)


def warnings_of_rank_0(pattern):
    return pytest.warns(match=pattern) if dist.get_rank() == 0 else contextlib.nullcontext()


@pytest.mark.parametrize(
    ("world_size", "layouts"),
    [
        (2, ["ddp", "tp", "replicate", "replicate_used", "fsdp1_whole", "peft", "published"]),
        (4, ["hsdp", "hybrid"]),
    ],
)
def test_each_rank_gets_its_own_replica_and_the_files_have_the_lowest(folder, world_size, layouts):
    in_processes(world_size, drift_and_resume, folder, layouts)
    for layout in layouts:
        reader = tiepoint.open(folder / layout)
        equal, drifted = reader.load("equal"), reader.load("drifted")
        assert_same(drifted.model, equal.model)
        assert_same(on_disk(drifted.info), on_disk(equal.info))
        assert not Path(equal.info.path, "state/rank_copies.safetensors").exists()


def undeclared(folder):
    def refused(model, name):
        with pytest.raises(tiepoint.MismatchError, match=f"'{name}'.*how it is sharded"):
            ckpt.save("a", model)

    rank = dist.get_rank()
    with tiepoint.Checkpointer(folder) as ckpt:
        model = Tied()
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["gain"])
        wrapped = DistributedDataParallel(model)
        drift(model.gain, rank)
        refused(wrapped, "gain")

        model = Tied()
        replicate(model, ignored_modules=[model.norm])
        drift(model.norm.bias, rank)
        refused(model, "norm.bias")

        # As under a tensor parallelism that cuts plain tensors: DDP does not span the two.
        groups = [dist.new_group([one]) for one in range(2)]
        wrapped = DistributedDataParallel(Tied(), process_group=groups[rank])
        drift(wrapped.module.gain, rank)
        refused(wrapped, "gain")

        # A DTensor declares its replicas anywhere.
        mesh = init_device_mesh("cpu", (2,))
        given, fresh = ([distribute_tensor(torch.ones(3), mesh) for _ in "ab"] for _ in "ab")
        for tensor in given:
            drift(tensor, rank)
        with warnings_of_rank_0("the replicas of"):
            ckpt.save("a", {"w": given[0]}, extra={"x": given[1]})
        ckpt.load("a", {"w": fresh[0]}, extra={"x": fresh[1]})
        assert_same(list(map(local, fresh)), list(map(local, given)))


def test_copies_that_no_wrapper_keeps_in_step_are_still_refused(folder):
    in_processes(2, undeclared, folder)


def with_buffers(rank):
    model = nn.BatchNorm1d(2)
    model.running_mean += rank + 1
    model.register_buffer("counts", torch.tensor([rank + 1]))
    model.register_buffer("same", torch.ones(2))
    return model


def resumed_buffers(target, world_size, name="a"):
    def load(ckpt):
        ckpt.load(name, model := with_buffers(-1))
        return weights(model)

    return on_threads(target, world_size, load)


def test_buffers_come_back_to_each_rank_and_only_unusual_ones_are_named(target):
    def save(ckpt, **options):
        for name in "ab":
            ckpt.save(name, with_buffers(ckpt.rank), overwrite=True, **options)

    own = [weights(with_buffers(rank)) for rank in range(3)]
    with pytest.warns(tiepoint.CheckpointWarning, match="replicas of 'counts' differ") as caught:
        on_threads(target, 3, save)
    assert len(caught) == 1
    assert_same(resumed_buffers(target, 3), own)
    assert_same(resumed_buffers(target, 2), own[:1] * 2)

    on_threads(target, 3, lambda ckpt: save(ckpt, may_differ="counts"))
    assert_same(resumed_buffers(target, 3), [one | {"counts": own[0]["counts"]} for one in own])


@DRIFTED
def test_the_commands_carry_the_other_copies_and_export_leaves_them(folder, tmp_path):
    files = {"a.txt": b"a", "b.txt": b"b"}
    on_threads(folder, 2, lambda ckpt: ckpt.save("a", with_buffers(ckpt.rank), files=files))
    (folder / "a/a.txt").unlink()
    run("amend", folder / "a")
    run("cp", folder / "a", f"{tmp_path}/copy/")
    run("verify", tmp_path / "copy/a")
    own = [weights(with_buffers(rank)) for rank in range(2)]
    assert_same(resumed_buffers(tmp_path / "copy", 2), own)

    shown = json.loads(run("show", "--json", folder / "a").stdout)["tensors"]
    assert [one["name"] for one in shown if one["differs"]] == ["counts", "running_mean"]
    assert "counts, running_mean" in run("show", folder / "a").stdout
    run("export", folder / "a", tmp_path / "out")
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"model.safetensors", "b.txt"}
    assert not differences(folder / "a", tmp_path / "out")


def drifting(layout, step):
    """Its largest tensor is more than a save looks at beforehand."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(600, 600), nn.BatchNorm1d(2))
    if layout == "ddp":
        model = DistributedDataParallel(model)
    else:
        distribute_module(model, init_device_mesh("cpu", (2,)))
    for tensor in (*model.parameters(), *model.buffers()):
        drift(tensor, step * dist.get_rank())
    return model


def snapshot_and_die(folder):
    dist.init_process_group("gloo")
    jobs = {one: tiepoint.Checkpointer(f"{folder}/{one}", rescue=True) for one in ("ddp", "tp")}
    for layout, ckpt in jobs.items():
        for step in (1, 2, 3):
            ckpt.snapshot(f"step-{step}", drifting(layout, step), step=step)
    dist.barrier()
    os.kill(os.getpid(), signal.SIGKILL)


def resume_rescued(folder):
    for layout in ("ddp", "tp"):
        with tiepoint.Checkpointer(folder / layout) as ckpt:
            info = ckpt.load("latest", model := drifting(layout, 0)).info
        assert (info.step, info.rescued) == (3, True)
        assert_same(held(model), held(drifting(layout, 3)))


def test_a_killed_job_whose_replicas_had_drifted_is_rescued(folder, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=":")
    result = torchrun(2, __file__, folder, check=False)
    assert "SIGKILL" in result.stderr, result.stderr
    in_processes(2, resume_rescued, folder)


if __name__ == "__main__":
    snapshot_and_die(sys.argv[1])


def test_only_what_may_differ_may_have_another_shape_on_each_rank(folder):
    def save(ckpt, **options):
        state = {"bank": torch.full([3 - ckpt.rank], 1.0 + ckpt.rank), "last": torch.ones(2)}
        ckpt.save("a", state, **options)

    with pytest.raises(tiepoint.LayoutError, match="disagree.*'bank'"):
        on_threads(folder, 3, save)
    on_threads(folder, 3, lambda ckpt: save(ckpt, may_differ=["bank"]))
    expected = {"bank": torch.ones(3), "last": torch.ones(2)}
    assert_same(tiepoint.open(folder).load("a").model, expected)
