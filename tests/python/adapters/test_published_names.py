"""A transformers model's files are those of save_pretrained, and loads give its names in memory."""

import json
import sys

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from transformers import core_model_loading as rules

import published
import tiepoint
from checks import assert_same, on_disk, weights
from manual import ROOT
from models import from_pretrained, logits, tiny
from ranks import command, in_processes, on_threads

# gpt_oss is published with its experts stacked.
TYPES = ["mixtral", "qwen3_moe", "llava", "qwen2_vl", "gpt_oss"]
EXPERTS = "model.layers.0.mlp.experts.gate_up_proj"


def sharded(model, mesh=None):
    fully_shard(model, mesh=mesh or init_device_mesh("cpu", (torch.distributed.get_world_size(),)))
    return model


def whole(model):
    return {
        k: v.full_tensor() if hasattr(v, "full_tensor") else v for k, v in weights(model).items()
    }


def save_each_type(folder):
    with tiepoint.Checkpointer(folder) as ckpt:
        return [ckpt.save(key, sharded(published.small(key))) for key in TYPES]


def load_each_type(folder):
    with tiepoint.Checkpointer(folder) as ckpt:
        for key in TYPES:
            model = sharded(published.small(key, seed=1))
            ckpt.load(key, model)
            assert_same(whole(model), weights(published.small(key)))


def test_two_ranks_write_what_save_pretrained_does_and_three_load_it(folder):
    for key, info in zip(TYPES, in_processes(2, save_each_type, folder)[0], strict=True):
        assert_same(on_disk(info), published.by_save_pretrained(published.small(key)), key)
    in_processes(3, load_each_type, folder)


def save_split_experts(folder):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "other"))
    with tiepoint.Checkpointer(folder) as ckpt:
        for axis in range(3):
            model = tiny("mixtral", num_local_experts=4)
            for layer in model.model.layers:
                for name, tensor in list(layer.mlp.experts.named_parameters()):
                    split = distribute_tensor(tensor.detach(), mesh["other"], [Shard(axis)])
                    layer.mlp.experts.register_parameter(name, torch.nn.Parameter(split))
                sharded(layer.mlp.experts, mesh["data"])
            ckpt.save(f"axis-{axis}", sharded(model, mesh["data"]))


def test_fsdp2_over_expert_and_tensor_parallelism_writes_the_same_files(folder, ckpt):
    in_processes(4, save_split_experts, folder)
    ckpt.save("whole", tiny("mixtral", num_local_experts=4))
    assert len({path.read_bytes() for path in folder.glob("*/model.safetensors")}) == 1


def test_every_call_still_gives_the_names_in_memory(ckpt, folder):
    config = published.small_config(published.class_of("llava"))
    config.tie_word_embeddings = config.text_config.tie_word_embeddings = True
    model = published.small("llava", config=config)
    model.lm_head.weight = model.get_input_embeddings().weight
    new, old = ckpt.save("new", model), ckpt.save("old", model, names="memory")
    assert "language_model.model.embed_tokens.weight" in on_disk(new)
    assert "model.language_model.embed_tokens.weight" in on_disk(old)
    assert old.ties and new.ties == old.ties == tiepoint.open(folder).list()[0].ties
    assert_same(ckpt.load("new").model, weights(model))
    assert list(tiepoint.open(folder).load("new", only="lm_head*").model) == ["lm_head.weight"]


def test_show_gives_the_checksums_of_the_tensors_in_memory(ckpt):
    def shown(info):
        tensors = json.loads(command("tiepoint", "--json", "show", info.path).stdout)["tensors"]
        return [(t["name"], t["shape"], t["size"], t["checksum"]) for t in tensors]

    model = tiny("mixtral")
    assert shown(ckpt.save("new", model)) == shown(ckpt.save("old", model, names="memory"))


@pytest.mark.parametrize("way", [{"names": "memory"}, {"rename": {}}, "state_dict"])
def test_the_names_in_memory_are_stored_on_request(ckpt, way):
    model = tiny("mixtral")
    info = (
        ckpt.save("a", model.state_dict()) if way == "state_dict" else ckpt.save("a", model, **way)
    )
    assert_same(on_disk(info), weights(model))


def test_a_tie_across_ranks_is_declared_by_its_names_in_memory(folder):
    names = ["model.language_model.embed_tokens.weight", "lm_head.weight"]
    stages = [published.small("llava"), published.small("llava")]
    stages[1].lm_head.weight.data.copy_(stages[0].get_parameter(names[0]))
    stages[0].lm_head = stages[1].model.language_model.embed_tokens = None
    info = on_threads(folder, 2, lambda ckpt: ckpt.save("a", stages[ckpt.rank], ties=[names]))[0]
    assert info.ties == [names]


@pytest.mark.parametrize("overlap", [False, True])
def test_an_optimizer_resumes_and_from_pretrained_opens(ckpt, overlap):
    def step(model, optimizer):
        model(input_ids=torch.tensor([[3, 4, 5]])).logits.square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    model, resumed = tiny("mixtral"), tiny("mixtral", seed=1)
    optimizer, fresh = (torch.optim.AdamW(m.parameters()) for m in (model, resumed))
    step(model, optimizer)
    info = ckpt.save_async("a", model, optimizer=optimizer, overlap=overlap).result()
    assert_same(weights(from_pretrained(type(model), info.path)), weights(model))
    ckpt.load("a", resumed, optimizer=fresh)
    step(model, optimizer)
    step(resumed, fresh)
    assert_same(weights(resumed), weights(model))


def test_export_publishes_either_layout_and_diff_sees_through_them(ckpt, tmp_path):
    def run(*words, **options):
        return command(sys.executable, "-m", "tiepoint", *words, **options)

    model = tiny("mixtral", tie_word_embeddings=True)
    new, old = ckpt.save("new", model, max_file_size=4000), ckpt.save("old", model, names="memory")
    for info in (new, old):
        run("export", info.path, tmp_path / info.name)
        assert_same(published.in_folder(tmp_path / info.name), published.by_save_pretrained(model))
    for other in (old.path, tmp_path / "old"):
        command("tiepoint", "diff", new.path, other)
    model.get_parameter(EXPERTS).data[1, 2, 3] += 1
    differing = command("tiepoint", "diff", ckpt.save("c", model).path, old.path, check=False)
    assert differing.returncode == 1 and EXPERTS in differing.stdout


class Doubling(rules.Transpose):
    def convert(self, tensors, **named):
        return {k: v.mul(2) for k, v in super().convert(tensors, **named).items()}

    @property
    def reverse_op(self):
        return self


def test_a_rule_that_is_no_pure_move_keeps_its_tensors_and_warns(ckpt):
    model = tiny("llama")
    model._weight_conversions = [
        rules.WeightConverter("twice.weight", "up_proj.weight", operations=[Doubling()]),
        rules.WeightConverter("turned.weight", "down_proj.weight", operations=[rules.Transpose()]),
    ]
    with pytest.warns(tiepoint.CheckpointWarning, match=r"layers.0.mlp.up_proj.*uses mul"):
        stored = on_disk(ckpt.save("a", model))
    mlp = model.model.layers[1].mlp
    assert_same(stored["model.layers.1.mlp.up_proj.weight"], mlp.up_proj.weight)
    assert_same(stored["model.layers.1.mlp.turned.weight"], mlp.down_proj.weight.T)
    assert_same(ckpt.load("a").model, weights(model))


def test_the_stored_checkpoint_with_published_names_opens():
    """tests/formats/v1-published is never changed."""
    run = tiepoint.open(ROOT / "tests/formats")
    run.verify("v1-published")
    found = run.load("v1-published")
    model = tiny("mixtral", seed=1, num_hidden_layers=1)
    model.load_state_dict(found.model)
    torch.testing.assert_close(logits(model), found.extra["logits"])
