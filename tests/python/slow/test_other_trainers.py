"""The stock Trainer and ours side by side, one axis at a time: PEFT's methods, the optimizers, and
the trainers of TRL and sentence-transformers."""

import dataclasses

import datasets
import peft
import pytest
import sentence_transformers
import torch
import transformers
import trl
from peft.mapping import PEFT_TYPE_TO_CONFIG_MAPPING
from sentence_transformers.sentence_transformer import losses
from transformers.training_args import OptimizerNames

import skips
import training
from checks import assert_same
from differential import compare, with_mixin
from models import logits, tiny, tokenizer, tokens
from ranks import command
from tiepoint.transformers import Trainer
from trainers import stopped, trained, trainer

pytestmark = pytest.mark.usefixtures("forget_the_accelerator")

# What a method needs beside its defaults, on a model that is 32 wide.
METHODS = {
    "ADALORA": {"total_step": 4, "init_r": 4, "target_r": 2},
    "ADAPTION_PROMPT": {"adapter_len": 2, "adapter_layers": 1, "target_modules": "self_attn"},
    "C3A": {"block_size": 8},
    "FOURIERFT": {"n_frequency": 20},
    "IA3": {"feedforward_modules": []},
    "MISS": {"r": 4},
    "MULTITASK_PROMPT_TUNING": {"num_tasks": 1, "num_ranks": 1},
    "OFT": {"oft_block_size": 8},
    "P_TUNING": {"encoder_hidden_size": 8},
    "ROAD": {"group_size": 8},
    "SHADOW": {"target_modules": None},
    "SHIRA": {"r": 2},
    "TRAINABLE_TOKENS": {"token_indices": [3, 4], "target_modules": ["embed_tokens"]},
    "LN_TUNING": {"target_modules": ["input_layernorm"]},
    "VBLORA": {"vector_length": 8, "num_vectors": 8},
    "WAVEFT": {"n_frequency": 20},
}
ARRANGEMENTS = {
    "dora": ("LORA", {"use_dora": True}),
    "biases": ("LORA", {"bias": "all"}),
    "embeddings": ("LORA", {"target_modules": ["embed_tokens", "q_proj"]}),
    "whole modules": ("LORA", {"modules_to_save": ["lm_head", "embed_tokens"]}),
    "some tokens": ("LORA", {"trainable_token_indices": [3, 4]}),
    "pissa": ("LORA", {"init_lora_weights": "pissa"}),
    "top k": ("VBLORA", METHODS["VBLORA"] | {"save_only_topk_weights": True}),
    "no projection": ("VERA", {"save_projection": False}),
    "projected prefix": ("PREFIX_TUNING", {"prefix_projection": True, "encoder_hidden_size": 8}),
} | {kind.value: (kind.value, METHODS.get(kind.value, {})) for kind in PEFT_TYPE_TO_CONFIG_MAPPING}

# What the stock Trainer cannot train here, with this model and without further libraries.
UNTRAINABLE = ["MULTITASK_PROMPT_TUNING", "POLY", "XLORA"]
FAILING_OPTIMIZERS = [
    "adalomo", "adamw_anyprecision", "adamw_torch_npu_fused", "adamw_torch_xla", "apollo_adamw",
    "apollo_adamw_layerwise", "galore_adafactor_layerwise", "galore_adamw_8bit",
    "galore_adamw_8bit_layerwise", "grokadamw", "lomo", "schedule_free_adamw",
    "schedule_free_radam", "schedule_free_sgd", "stable_adamw",
]  # fmt: skip
CASES = skips.except_for(ARRANGEMENTS, UNTRAINABLE, skips.STOCK_CANNOT)
OPTIMIZERS = skips.except_for(
    [name.value for name in OptimizerNames], FAILING_OPTIMIZERS, skips.STOCK_CANNOT
)


def base(**changes):
    changes = {"use_cache": False} | changes  # X-LoRA insists.
    return tiny("llama", hidden_size=32, intermediate_size=32, attention_bias=True, **changes)


def adapted(method, options):
    kind = PEFT_TYPE_TO_CONFIG_MAPPING[peft.PeftType(method)]
    usual = {
        "target_modules": ["q_proj", "v_proj"],
        "num_virtual_tokens": 2,
        "task_type": "CAUSAL_LM",
    }
    fields = {field.name for field in dataclasses.fields(kind)}
    config = kind(**{key: value for key, value in usual.items() if key in fields} | options)
    return peft.get_peft_model(base(), config)


@pytest.mark.parametrize("case", CASES)
def test_a_peft_method(tmp_path, case):
    def make(kind, folder):
        return trainer(folder, adapted(*ARRANGEMENTS[case]), kind=kind, max_steps=4)

    ours, stock = compare(tmp_path, make, transformers.Trainer)
    expected = logits(peft.PeftModel.from_pretrained(base(), stock).eval())
    assert_same(logits(peft.PeftModel.from_pretrained(base(), ours).eval()), expected)


def shaken(model):
    """Many adapters begin by changing nothing."""
    with torch.no_grad():
        for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model


def outputs(model):
    is_multitask = model.active_peft_config.peft_type == "MULTITASK_PROMPT_TUNING"
    is_poly = model.active_peft_config.peft_type == "POLY"
    tasks = {"task_ids": torch.zeros(2, dtype=torch.long)} if is_multitask or is_poly else {}
    torch.manual_seed(0)
    return model.eval()(input_ids=tokens(1), **tasks).logits


def mixture_of_loras(tmp_path):
    experts = {name: str(tmp_path / name) for name in "01"}
    for path in experts.values():
        shaken(adapted("LORA", {})).save_pretrained(path)
    return {"hidden_size": 32, "xlora_size": 8, "adapters": experts}


@pytest.mark.parametrize("case", ARRANGEMENTS)
def test_a_stock_adapter_imports_and_loads(ckpt, folder, tmp_path, case):
    method, options = ARRANGEMENTS[case]
    options = mixture_of_loras(tmp_path) if method == "XLORA" else options
    original, stock = shaken(adapted(method, options)), tmp_path / "stock"
    original.save_pretrained(stock)
    command("tiepoint", "import", stock, folder / "imported")

    # PEFT cannot put projected prompts back into an encoder that is to be trained.
    if case != "projected prefix":
        control, model = adapted(method, options), adapted(method, options)
        control.load_adapter(stock, "default")
        ckpt.load("imported", model)
        assert_same(outputs(model), outputs(control))

    ckpt.save("ours", original)
    expected = outputs(peft.PeftModel.from_pretrained(base(), stock))
    # With the top k, PEFT's folder rounds the weights, and ours keeps them.
    for name in ("imported",) if case == "top k" else ("imported", "ours"):
        model = peft.get_peft_model(base(), peft.PeftConfig.from_pretrained(stock))
        ckpt.load(name, model)
        assert_same(outputs(model), expected, name)


def test_a_pruned_stock_adalora_imports_and_loads(ckpt, folder, tmp_path):
    model = shaken(adapted("ADALORA", METHODS["ADALORA"] | {"tfinal": 2}))
    for step in range(1, 4):
        outputs(model).square().mean().backward()
        model.base_model.update_and_allocate(step)
    model.save_pretrained(tmp_path / "stock")
    command("tiepoint", "import", tmp_path / "stock", folder / "imported")
    other = peft.get_peft_model(base(), peft.PeftConfig.from_pretrained(tmp_path / "stock"))
    assert other.active_peft_config.rank_pattern
    ckpt.load("imported", other)
    assert_same(outputs(other), outputs(peft.PeftModel.from_pretrained(base(), tmp_path / "stock")))


def test_adalora_goes_on_pruning_after_a_resume(tmp_path):
    class Allocating(transformers.TrainerCallback):
        def on_optimizer_step(self, args, state, control, model, **_):
            model.base_model.update_and_allocate(state.global_step + 1)

    def make(kind, folder):
        model = adapted("ADALORA", METHODS["ADALORA"] | {"tfinal": 2})
        return trainer(folder, model, kind=kind, max_steps=4, given={"callbacks": [Allocating()]})

    compare(tmp_path, make, transformers.Trainer)


@pytest.mark.parametrize("optim", OPTIMIZERS)
def test_an_optimizer(tmp_path, optim):
    def make(kind, folder):
        # Smaller tensors are not quantized.
        model = tiny("llama", hidden_size=64, intermediate_size=64, num_hidden_layers=1)
        low_rank = {"optim_target_modules": ["mlp"], "optim_args": "rank=4"}
        options = low_rank if optim.startswith(("galore", "apollo")) else {}
        return trainer(folder, model, kind=kind, max_steps=4, optim=optim, **options)

    if optim.endswith("layerwise"):
        # The Trainer hides their state in hooks, so the stock one does not resume it either.
        results = []
        for kind in (transformers.Trainer, Trainer):
            stopped(make(kind, tmp_path / kind.__module__), 3)
            results.append(trained(make(kind, tmp_path / kind.__module__), True))
        assert_same(*results)
    else:
        compare(tmp_path, make, transformers.Trainer)


def texts(*columns):
    rows = {c: [f"{i % 7} {(i + n) % 5} {n} " for i in range(16)] for n, c in enumerate(columns)}
    return datasets.Dataset.from_dict(rows)


def settings(kind, folder, **more):
    usual = training.arguments(folder)
    names = (
        "per_device_train_batch_size",
        "learning_rate",
        "use_cpu",
        "disable_tqdm",
        "save_steps",
    )
    return kind(
        str(folder), max_steps=4, report_to=[], **{n: getattr(usual, n) for n in names}, **more
    )


@pytest.mark.parametrize("name", ["SFT", "DPO", "GRPO"])
@pytest.mark.parametrize("with_lora", [False, True])
def test_a_trl_trainer(tmp_path, name, with_lora):
    tiny("llama").save_pretrained(tmp_path / "base")
    columns, options, given = {
        "SFT": (["text"], {}, {}),
        "DPO": (["prompt", "chosen", "rejected"], {}, {}),
        "GRPO": (
            ["prompt"],
            {"num_generations": 2, "max_completion_length": 3},
            {"reward_funcs": lambda completions, **_: [float(len(c)) for c in completions]},
        ),
    }[name]

    def make(kind, folder):
        torch.manual_seed(0)
        return kind(
            model=str(tmp_path / "base"),
            args=settings(getattr(trl, f"{name}Config"), folder, bf16=False, **options),
            train_dataset=texts(*columns),
            processing_class=tokenizer(),
            peft_config=peft.LoraConfig(r=2, task_type="CAUSAL_LM") if with_lora else None,
            **given,
        )

    compare(tmp_path, make, getattr(trl, f"{name}Trainer"))


@pytest.mark.parametrize("with_classifier", [False, True])
def test_a_sentence_transformer(tmp_path, with_classifier):
    tiny("roberta", class_name="RobertaModel", pad_token_id=0).save_pretrained(tmp_path / "base")
    tokenizer().save_pretrained(tmp_path / "base")
    stock = sentence_transformers.SentenceTransformerTrainer

    def make(kind, folder):
        torch.manual_seed(0)
        model = sentence_transformers.SentenceTransformer(str(tmp_path / "base"), device="cpu")
        data, loss = texts("a", "b"), losses.MultipleNegativesRankingLoss(model)
        if with_classifier:
            data, loss = data.add_column("label", [0, 1] * 8), losses.SoftmaxLoss(model, 16, 2)
        args = settings(sentence_transformers.SentenceTransformerTrainingArguments, folder)
        return kind(model=model, args=args, train_dataset=data, loss=loss)

    def embedded(folder):
        model = sentence_transformers.SentenceTransformer(str(folder), device="cpu")
        return model.encode(["1 2 3"], convert_to_tensor=True)

    assert_same(*map(embedded, compare(tmp_path, make, stock)))
    make(with_mixin(stock), tmp_path / "final").save_model()
    assert_same(embedded(tmp_path / "final"), embedded(tmp_path / "base"))
