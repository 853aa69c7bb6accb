"""Megatron Core's sharded state dicts, with its GPT built on the CPU."""

import argparse
import dataclasses

import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.dist_checkpointing.mapping import ShardedObject
from megatron.core.dist_checkpointing.optimizer import (
    get_param_id_to_sharded_param_map,
    optim_state_to_sharding_state,
)
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer import TransformerConfig

import tiepoint
import tiepoint.megatron
from checks import assert_same, numbered
from manual import FRAMEWORKS, run_examples
from ranks import PRELOADED, in_processes

PRELOADED.append("megatron.core.models.gpt")

EMBEDDING = "embedding.word_embeddings.weight"
GATE_AND_UP = "decoder.layers.mlp.linear_fc1.weight"


def gpt(seed, tensor_size, pipeline_size=1, vocabulary=12):
    """On the CPU, Megatron draws each whole weight and keeps its own part of it."""
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(tensor_size, pipeline_size)
    config = TransformerConfig(
        num_layers=2,
        hidden_size=8,
        ffn_hidden_size=12,
        num_attention_heads=4,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        use_cpu_initialization=True,
        tensor_model_parallel_size=tensor_size,
        pipeline_model_parallel_size=pipeline_size,
        pipeline_dtype=torch.float32,
    )
    torch.manual_seed(seed)
    # The first and the last stage exchange the tied embedding on a GPU.
    torch.Tensor.cuda = lambda tensor: tensor
    return GPTModel(
        config,
        get_gpt_layer_local_spec(),
        vocabulary,
        max_sequence_length=4,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        share_embeddings_and_output_weights=True,
    )


def stepped(model):
    """Adam after a step in which each weight was its own gradient."""
    optimizer = torch.optim.Adam(model.parameters(), lr=0.125)
    for parameter in model.parameters():
        parameter.grad = parameter.detach().clone()
    optimizer.step()
    return optimizer


def sharded_state(model, optimizer):
    """As Megatron's own optimizers make it."""
    of_model, state = model.sharded_state_dict(), optimizer.state_dict()
    step = state["state"][0]["step"]
    by_number = get_param_id_to_sharded_param_map(of_model, model.parameters())
    optim_state_to_sharding_state(state, by_number, exclude_keys=("step",))
    state["state"]["common_step"] = step
    return {"model": of_model, "optimizer": state}


def save_on_two(folder):
    model = gpt(0, 2)
    state = sharded_state(model, stepped(model)) | {"iteration": 7}
    state["random"] = ShardedObject("random", f"of {dist.get_rank()}", (2,), (dist.get_rank(),))
    with tiepoint.Checkpointer(folder) as ckpt:
        tiepoint.megatron.save_async(ckpt, "a", state, step=7)
        state["random"].data = None
        assert tiepoint.megatron.load(ckpt, "a", state)["random"] == f"of {dist.get_rank()}"
    return {name: tensor.detach() for name, tensor in model.named_parameters()}


def load_and_save(folder, layouts):
    for tensor_size, pipeline_size in layouts:
        model = gpt(1, tensor_size, pipeline_size)
        state = sharded_state(model, stepped(model))
        state["optimizer"]["param_groups"][0]["lr"] = 1.0
        with tiepoint.Checkpointer(folder) as ckpt:
            loaded = tiepoint.megatron.load(ckpt, "a", state)
            model.load_state_dict(loaded["model"])
            (group,) = loaded["optimizer"]["param_groups"]
            assert (loaded["iteration"], group["lr"]) == (7, 0.125)
            assert len(group["params"]) == len(list(model.parameters()))
            assert loaded["optimizer"]["state"]["common_step"] == 1
            for number, parameter in enumerate(model.parameters()):
                assert loaded["optimizer"]["state"][number]["exp_avg"].shape == parameter.shape
            tiepoint.megatron.save(ckpt, f"tp{tensor_size}-pp{pipeline_size}", state)


def test_tensors_are_stored_whole_and_load_in_any_layout(folder):
    halves = in_processes(2, save_on_two, folder)
    run = tiepoint.open(folder)
    saved = run.load("a")
    assert_same(saved.model[EMBEDDING], torch.cat([half[EMBEDDING] for half in halves]))
    # Each rank holds its rows of the gate, and then its rows of the up projection.
    cut = [half["decoder.layers.1.mlp.linear_fc1.weight"].chunk(2) for half in halves]
    assert_same(saved.model[GATE_AND_UP][1], torch.cat([c[i] for i in (0, 1) for c in cut]))
    assert f"optimizer.state.exp_avg.{GATE_AND_UP}" in saved.extra["optimizer"]

    in_processes(1, load_and_save, folder, [(1, 1)])
    in_processes(4, load_and_save, folder, [(4, 1), (2, 2), (1, 2)])
    for name in ("tp1-pp1", "tp4-pp1", "tp2-pp2", "tp1-pp2"):
        again = run.load(name)
        assert_same(
            [again.model, again.extra["optimizer"]], [saved.model, saved.extra["optimizer"]]
        )


def load_padded(folder):
    model = gpt(1, 2, vocabulary=16)
    with tiepoint.Checkpointer(folder) as ckpt:
        tiepoint.megatron.load(ckpt, "a", {"model": model.sharded_state_dict()})
    return model.embedding.word_embeddings.weight.detach()


def test_a_vocabulary_may_be_padded_differently(folder):
    in_processes(2, save_on_two, folder)
    saved = tiepoint.open(folder).load("a").model[EMBEDDING]
    loaded = torch.cat(in_processes(2, load_padded, folder))
    assert_same(loaded, torch.cat([saved, torch.zeros(4, 8)]))


def test_what_is_lacking_is_refused_before_anything_changes(ckpt):
    weight = ShardedTensor.from_rank_offsets("w", numbered(2, 3))
    tiepoint.megatron.save(ckpt, "a", {"w": weight, "copy": dataclasses.replace(weight)})
    given = {
        "w": ShardedTensor.from_rank_offsets("w", torch.zeros(2, 3)),
        "new": [ShardedTensor.from_rank_offsets("v", torch.ones(1))],
        "object": ShardedObject("o", "mine", (1,), (0,)),
    }
    with pytest.raises(tiepoint.LayoutError, match="lacks 'o/shard_0_1', 'v'"):
        tiepoint.megatron.load(ckpt, "a", given)
    assert not given["w"].data.any()
    expected = {"w": numbered(2, 3), "new": [torch.ones(1)], "object": "mine"}
    assert_same(tiepoint.megatron.load(ckpt, "a", given, strict=False), expected)
    assert_same(tiepoint.megatron.load(ckpt, "a", {"w": weight.without_data()})["w"], weight.data)


def test_a_pickle_and_another_kind_of_checkpoint_are_refused(ckpt):
    with pytest.raises(tiepoint.LayoutError, match=r"\['args'\] is a Namespace"):
        tiepoint.megatron.save(ckpt, "a", {"args": argparse.Namespace()})
    ckpt.save("a", {"w": numbered(2)})
    with pytest.raises(tiepoint.LayoutError, match="did not save 'a'"):
        tiepoint.megatron.load(ckpt, "a", {})


class OnTheCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, _, given=(), named=None):
        named = {k: "cpu" if k == "device" else v for k, v in (named or {}).items()}
        return function(*given, **named)


def with_distributed_optimizer(seed):
    """Megatron's own, which is told that the CPU is a GPU."""
    model = gpt(seed, 1).bfloat16()
    torch.cuda.current_device = lambda: "cpu"
    torch.Tensor.type = lambda t, *new: (
        t.to(*new) if new else f"torch.cuda.{'Float' if t.itemsize == 4 else 'BFloat16'}Tensor"
    )
    wrapping = DistributedDataParallelConfig(
        use_distributed_optimizer=True, grad_reduce_in_fp32=True
    )
    wrapped = DistributedDataParallel(model.config, wrapping, model)
    config = OptimizerConfig(lr=0.125, bf16=True, use_distributed_optimizer=True, clip_grad=0)
    with OnTheCpu():
        optimizer = get_megatron_optimizer(config, [wrapped])
    # Without Apex, Megatron can describe only an optimizer that has taken a step.
    for shard in (p for group in optimizer.optimizer.param_groups for p in group["params"]):
        shard.grad = shard.detach().clone()
    optimizer.optimizer.step()
    return model, optimizer


def state_of(model, optimizer, **named):
    of_model = model.sharded_state_dict()
    metadata = {"distrib_optim_sharding_type": "dp_reshardable"}
    return {
        "model": of_model,
        "optimizer": optimizer.sharded_state_dict(of_model, metadata=metadata, **named),
    }


def moments(optimizer):
    """Of all ranks, in the order of their buffer."""
    inner, own = optimizer.optimizer, {}
    for group in inner.param_groups:
        for shard in group["params"]:
            own |= dict(zip(shard.tolist(), inner.state[shard]["exp_avg"].tolist(), strict=True))
    dist.all_gather_object(ranks := [None] * dist.get_world_size(), own)
    return {weight: moment for rank in ranks for weight, moment in rank.items()}


def save_distributed_optimizer(folder):
    model, optimizer = with_distributed_optimizer(0)
    keyed = {(torch.bfloat16, torch.float32): [7]}
    with tiepoint.Checkpointer(folder) as ckpt:
        tiepoint.megatron.save(ckpt, "a", state_of(model, optimizer) | {"as before 0.21": keyed})
    return moments(optimizer)


def load_distributed_optimizer(folder):
    model, optimizer = with_distributed_optimizer(1)
    with tiepoint.Checkpointer(folder) as ckpt:
        loaded = tiepoint.megatron.load(ckpt, "a", state_of(model, optimizer, is_loading=True))
    assert loaded["as before 0.21"] == {(torch.bfloat16, torch.float32): [7]}
    optimizer.load_state_dict(loaded["optimizer"])
    return moments(optimizer)


def test_the_distributed_optimizer_resumes_on_another_number_of_ranks(folder):
    saved = in_processes(2, save_distributed_optimizer, folder)[0]
    assert len(saved) > 100 and in_processes(3, load_distributed_optimizer, folder)[0] == saved


def example():
    return run_examples(FRAMEWORKS, "Megatron Core", model=gpt(0, 1))


def test_the_manuals_example():
    assert in_processes(1, example) == [1]
