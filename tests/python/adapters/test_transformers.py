"""transformers models: from_pretrained opens what is saved, with every value right."""

import json
from pathlib import Path

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    apply_activation_checkpointing,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

import tiepoint
from checks import assert_same, on_disk, weights
from models import FAMILIES, from_pretrained, logits, tiny, train
from ranks import in_processes, on_threads


def config_of(info):
    return json.loads(Path(info.path, "config.json").read_text())


def shard(model):
    mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    for module in list(model.modules()):
        if (
            type(module).__name__ in model._no_split_modules
            and "Embed" not in type(module).__name__
        ):
            fully_shard(module, mesh=mesh)
    fully_shard(model, mesh=mesh)
    assert all(isinstance(parameter, DTensor) for parameter in model.parameters())
    return model


def with_lora(model, seed=3):
    torch.manual_seed(seed)
    config = peft.LoraConfig(
        r=2, target_modules=["q_proj", "v_proj"], modules_to_save=["norm"], init_lora_weights=False
    )
    return peft.get_peft_model(model, config).eval()


def save_every_family(folder):
    with tiepoint.Checkpointer(folder) as ckpt:
        infos = {family: ckpt.save(family, shard(tiny(family))) for family in FAMILIES}
        with pytest.warns(tiepoint.CheckpointWarning, match=r"tie_weights\(\)"):
            infos["split"] = ckpt.save("split", shard(split(tiny("llama"))))
        infos["lora"] = ckpt.save("lora", shard(with_lora(tiny("llama"))))
        return infos


@pytest.fixture(scope="module")
def from_fsdp2(tmp_path_factory):
    return in_processes(4, save_every_family, tmp_path_factory.mktemp("families"))[0]


KEPT_NAMES = {
    "gpt2": ["transformer.wte.weight"],
    "llama": ["model.embed_tokens.weight"],
    "roberta": ["lm_head.bias", "roberta.embeddings.word_embeddings.weight"],
    "t5": ["shared.weight"],
    "mixtral": [],
}


@pytest.mark.parametrize("family", FAMILIES)
def test_from_pretrained_opens_what_four_fsdp2_ranks_saved(from_fsdp2, family):
    info, original = from_fsdp2[family], tiny(family)
    opened = from_pretrained(type(original), info.path)
    assert_same(weights(opened), weights(original))
    torch.testing.assert_close(logits(opened), logits(original), atol=1e-5, rtol=1e-5)
    assert sorted(tie[0] for tie in info.ties) == KEPT_NAMES[family]
    assert not {alias for tie in info.ties for alias in tie[1:]} & on_disk(info).keys()
    assert config_of(info)["architectures"] == [type(original).__name__]


def checkpointed_in_mixed_precision(seed):
    model, policy = tiny("llama", seed, use_cache=False), MixedPrecisionPolicy(torch.bfloat16)
    apply_activation_checkpointing(model, check_fn=lambda m: isinstance(m, LlamaDecoderLayer))
    mesh = init_device_mesh("cpu", (4,))
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh, mp_policy=policy, reshard_after_forward=2)
    return fully_shard(model, mesh=mesh, mp_policy=policy)


def with_a_tensor_parallel_tie(seed):
    model = tiny("llama", seed, vocab_size=40)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    plan = {
        "model.embed_tokens": RowwiseParallel(input_layouts=Replicate()),
        "lm_head": ColwiseParallel(output_layouts=Replicate()),
    }
    parallelize_module(model, mesh["tensor"], plan).tie_weights()
    return fully_shard(model, mesh=mesh["data"])


def adapter_under_fsdp1(seed):
    return FullyShardedDataParallel(
        with_lora(tiny("llama"), seed), device_id=torch.device("cpu"), use_orig_params=True
    )


def resume_wrapped_models(folder):
    with tiepoint.Checkpointer(folder) as ckpt:
        for make in (
            checkpointed_in_mixed_precision,
            with_a_tensor_parallel_tie,
            adapter_under_fsdp1,
        ):
            model, resumed = make(0), make(1)
            optimizer, fresh = (torch.optim.AdamW(m.parameters()) for m in (model, resumed))
            train(model, optimizer, range(2), ckpt.rank // 2)
            ckpt.save(make.__name__, model, optimizer=optimizer)
            ckpt.load(make.__name__, resumed, optimizer=fresh)
            train(model, optimizer, [2], ckpt.rank // 2)
            train(resumed, fresh, [2], ckpt.rank // 2)
            assert_same(logits(resumed), logits(model), make.__name__)


def test_models_under_several_wrappers_resume_and_open(folder):
    in_processes(4, resume_wrapped_models, folder)
    for make in (checkpointed_in_mixed_precision, with_a_tensor_parallel_tie):
        from_pretrained(transformers.AutoModelForCausalLM, folder / make.__name__)
    assert (folder / "adapter_under_fsdp1" / "adapter_model.safetensors").exists()


def test_the_configs_are_those_that_save_pretrained_writes(ckpt, tmp_path):
    model = tiny("llama").bfloat16()
    model.generation_config.max_new_tokens = 7
    info = ckpt.save("a", torch.compile(model))
    assert model.config.architectures is None
    model.save_pretrained(tmp_path / "theirs")
    for name in ("config.json", "generation_config.json"):
        assert Path(info.path, name).read_text() == (tmp_path / "theirs" / name).read_text()
    assert transformers.AutoModelForCausalLM.from_pretrained(info.path).dtype is torch.bfloat16


def test_the_configs_dtype_holds_every_weight(ckpt):
    model = tiny("llama").bfloat16()
    model.model.norm.weight.data = torch.rand(16)
    opened = from_pretrained(type(model), ckpt.save("a", model).path)
    assert_same(weights(opened), weights(model.float()))


def test_each_part_opens_in_from_pretrained(ckpt):
    info = ckpt.save("a", tiny("llama"), parts={"ema": tiny("llama", 1), "critic": tiny("gpt2")})
    for part, model in (("ema", tiny("llama", 1)), ("critic", tiny("gpt2"))):
        opened = from_pretrained(transformers.AutoModelForCausalLM, Path(info.path, part))
        assert_same(weights(opened), weights(model))


class UndeclaredConfig(transformers.PretrainedConfig):
    model_type = "undeclared"
    share_module: bool = False


class Undeclared(transformers.PreTrainedModel):
    """One embedding under three names, of which the class says nothing."""

    config_class = UndeclaredConfig

    def __init__(self, config):
        super().__init__(config)
        table, second, third = (nn.Embedding(6, 4) for _ in range(3))
        if config.share_module:
            second = third = table
        second.weight = third.weight = table.weight
        self.transformer = nn.ModuleDict({"wte": table})
        self.single_discrete_encoder = second
        self.multi_discrete_encoder = nn.Sequential(third, nn.Linear(4, 2))
        self.post_init()


@pytest.mark.parametrize("share_module", [True, False])
def test_a_tie_that_the_class_does_not_declare_is_kept_and_opens(ckpt, tmp_path, share_module):
    model = Undeclared(UndeclaredConfig(share_module=share_module))
    with pytest.raises(RuntimeError, match="shared tensors"):
        model.save_pretrained(tmp_path / "theirs")
    info = ckpt.save("a", model)
    names = ["transformer.wte", "multi_discrete_encoder.0", "single_discrete_encoder"]
    assert info.ties == [[name + ".weight" for name in names]]

    resumed = Undeclared(model.config)
    ckpt.load("a", resumed)
    assert resumed.multi_discrete_encoder[0].weight is resumed.transformer.wte.weight
    assert_same(weights(resumed), weights(model))
    assert_same(weights(from_pretrained(Undeclared, info.path)), weights(model))


def test_a_tie_that_the_config_turns_off_is_written_under_both_names(ckpt):
    model = tiny("llama", tie_word_embeddings=False)
    model.lm_head.weight = model.model.embed_tokens.weight
    assert_same(weights(from_pretrained(type(model), ckpt.save("a", model).path)), weights(model))


def test_a_declared_kept_name_does_not_cost_the_name_that_transformers_needs(ckpt):
    model = tiny("llama")
    info = ckpt.save("a", model, ties=[["lm_head.weight", "model.embed_tokens.weight"]])
    assert info.ties == [["lm_head.weight", "model.embed_tokens.weight"]]
    assert "model.embed_tokens.weight" in on_disk(info)


def split(model):
    """The head has become a parameter of its own, and has drifted."""
    head = model.get_output_embeddings()
    head.weight = nn.Parameter(head.weight.detach() + 0.5)
    return model


@pytest.mark.parametrize("family", ["gpt2", "llama", "roberta", "t5"])
def test_a_pair_that_only_the_config_ties_keeps_both_values(ckpt, family):
    model = split(tiny(family))
    with pytest.warns(tiepoint.CheckpointWarning, match=r"turns tying off.*tie_weights\(\)"):
        info = ckpt.save("a", model)
    assert model.config.tie_word_embeddings and not config_of(info)["tie_word_embeddings"]
    opened = from_pretrained(type(model), info.path)
    assert_same(weights(opened), weights(model))
    torch.testing.assert_close(logits(opened), logits(model))

    for destination, options in ((tiny(family, 1), {}), (split(tiny(family, 1)), {"retie": True})):
        before = weights(destination)
        with pytest.raises(tiepoint.MismatchError):
            ckpt.load("a", destination, **options)
        assert_same(weights(destination), before)


def test_a_pair_that_from_pretrained_left_apart_is_no_cause_for_a_warning(ckpt, tmp_path):
    split(tiny("t5")).save_pretrained(tmp_path / "flan")
    model = transformers.T5ForConditionalGeneration.from_pretrained(tmp_path / "flan")
    info = ckpt.save("a", model)
    ckpt.load("a", model, retie=True)
    for result in (model, from_pretrained(type(model), info.path)):
        assert_same(weights(result), weights(split(tiny("t5"))))


def test_a_sharded_pair_that_only_the_config_ties_keeps_both_values(from_fsdp2):
    opened = from_pretrained(transformers.LlamaForCausalLM, from_fsdp2["split"].path)
    assert_same(weights(opened), weights(split(tiny("llama"))))


def test_a_move_to_a_device_that_copies_each_parameter(ckpt, lazy_device):
    model = tiny("gpt2").to(lazy_device)
    assert model.lm_head.weight is not model.transformer.wte.weight
    with pytest.warns(tiepoint.CheckpointWarning, match=r"tie_weights\(\)"):
        info = ckpt.save("a", model)
    assert info.ties == [] and config_of(info)["tie_word_embeddings"]
    assert_same(on_disk(info), weights(tiny("gpt2")))

    ckpt.save("tied", tiny("gpt2"))
    for name in ("a", "tied"):
        moved = tiny("gpt2", seed=1).to(lazy_device)
        with pytest.warns(tiepoint.CheckpointWarning, match="retie=True"):
            ckpt.load(name, moved)
        assert moved.lm_head.weight is not moved.transformer.wte.weight
        assert_same(weights(moved), weights(tiny("gpt2")))

        moved = tiny("gpt2", seed=1).to(lazy_device)
        ckpt.load(name, moved, retie=True)
        assert moved.lm_head.weight is moved.transformer.wte.weight
        assert_same(weights(moved), weights(tiny("gpt2")))


def test_pipeline_stages_of_one_class_agree_on_the_config(folder):
    stages = [tiny("llama") for _ in range(3)]
    for rank, stage in enumerate(stages):
        stage.model.layers = nn.ModuleDict(
            {"0": stage.model.layers[0]} if rank < 2 else {"1": stage.model.layers[1]}
        )
        if rank != 0:
            stage.model.embed_tokens = None
        if rank != 2:
            stage.model.norm = stage.lm_head = None
    ties = [["model.embed_tokens.weight", "lm_head.weight"]]
    info = on_threads(folder, 3, lambda ckpt: ckpt.save("a", [stages[ckpt.rank]], ties=ties))[0]
    assert "lm_head.weight" not in on_disk(info)
    opened = from_pretrained(transformers.LlamaForCausalLM, info.path)
    assert_same(weights(opened), weights(tiny("llama")))


def test_the_base_model_prefix_is_added_and_stripped(ckpt):
    base, task = tiny("gpt2", 0, "GPT2Model"), tiny("gpt2", 1)
    ckpt.save("base", base)
    assert ckpt.load("base", task).missing == []
    assert_same(weights(task.transformer), weights(base))

    classifier = tiny("gpt2", 2, "GPT2ForSequenceClassification")
    ckpt.save("task", classifier)
    with pytest.raises(tiepoint.LayoutError, match="score.weight"):
        ckpt.load("task", base)
    assert ckpt.load("task", base, strict=False).unexpected == ["score.weight"]
    assert_same(weights(base), weights(classifier.transformer))


def test_a_class_with_its_own_code_brings_its_files(ckpt, tmp_path, monkeypatch):
    (tmp_path / "own_model.py").write_text(
        "import torch, transformers\n"
        "class OwnConfig(transformers.PretrainedConfig):\n"
        "    model_type = 'own'\n"
        "class OwnModel(transformers.PreTrainedModel):\n"
        "    config_class = OwnConfig\n"
        "    def __init__(self, config):\n"
        "        super().__init__(config)\n"
        "        self.layer = torch.nn.Linear(2, 2)\n"
        "        self.post_init()\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    from own_model import OwnConfig, OwnModel

    OwnConfig.register_for_auto_class()
    OwnModel.register_for_auto_class("AutoModel")
    info = ckpt.save("a", OwnModel(OwnConfig()))
    assert ckpt.read_file("a", "own_model.py") == (tmp_path / "own_model.py").read_bytes()
    expected = {"AutoConfig": "own_model.OwnConfig", "AutoModel": "own_model.OwnModel"}
    assert config_of(info)["auto_map"] == expected


def test_a_peft_model_saves_its_adapter_alone(from_fsdp2, tmp_path):
    info, original = from_fsdp2["lora"], with_lora(tiny("llama"))
    original.save_pretrained(tmp_path)
    assert Path(info.path, "adapter_model.safetensors").exists()
    assert_same(on_disk(info), peft.load_peft_weights(str(tmp_path)))
    opened = peft.PeftModel.from_pretrained(tiny("llama"), info.path)
    torch.testing.assert_close(logits(opened), logits(original))


def prompt_tuned(model):
    config = peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    return peft.get_peft_model(model, config).eval()


def with_integrated_lora(model):
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["q_proj"]))
    return model.eval()


@pytest.mark.parametrize("adapt", [with_lora, prompt_tuned, with_integrated_lora])
def test_an_adapter_resumes_with_its_optimizer(ckpt, adapt):
    def step(model, optimizer):
        model(input_ids=torch.tensor([[3, 4, 5]])).logits.square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    model, resumed = adapt(tiny("llama")), adapt(tiny("llama"))
    optimizer, fresh = (torch.optim.AdamW(m.parameters(), lr=0.1) for m in (model, resumed))
    step(model, optimizer)
    info = ckpt.save("a", model, optimizer=optimizer)
    assert not any("mlp.up_proj" in name for name in on_disk(info))
    opened = peft.PeftModel.from_pretrained(tiny("llama"), info.path)
    torch.testing.assert_close(logits(opened), logits(model))

    ckpt.load("a", resumed, optimizer=fresh)
    step(model, optimizer)
    step(resumed, fresh)
    assert_same(weights(resumed), weights(model))
