"""torchtitan's trainer on the CPU, with models that are small and that transformers has too."""

import json
import os
import random
import sys
import types
from pathlib import Path

import tokenizers
import torch
import torch.distributed as dist
import transformers
from torchtitan.tools import utils

# Its modules copy these as they are imported.
utils.device_type, utils.get_local_device = "cpu", lambda: torch.device("cpu")
utils.device_module = types.SimpleNamespace(
    **dict.fromkeys(["set_device", "empty_cache", "reset_peak_memory_stats"], lambda *_: None),
    synchronize=lambda *_: None,
    current_device=lambda: 0,
    get_device_name=lambda *_: "CPU",
    get_device_properties=lambda _: types.SimpleNamespace(total_memory=1 << 34),
    memory_stats=lambda _: {},
)

from torch.distributed.fsdp import FSDPModule  # noqa: E402
from torchtitan.components.checkpointer import CheckpointManager as StockManager  # noqa: E402, F401
from torchtitan.components.data.text_datasets import DATASETS  # noqa: E402
from torchtitan.components.optim import EMA  # noqa: E402
from torchtitan.config.function import Function  # noqa: E402, F401
from torchtitan.config.parallelism import ParallelismConfig  # noqa: E402
from torchtitan.models.common.attention import VarlenInnerAttention  # noqa: E402
from torchtitan.models.llama3 import flavors as llama3  # noqa: E402
from torchtitan.models.qwen3 import flavors as qwen3  # noqa: E402
from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel  # noqa: E402
from torchtitan_recipes.tests.models.qwen3 import qwen3_moe_debug  # noqa: E402

import tiepoint.torchtitan  # noqa: E402
from ranks import PRELOADED  # noqa: E402

PRELOADED[:] = ["pytest", "torch._dynamo", __name__]
WORDS = [f"w{number}" for number in range(200)]
LENGTH = 16
_SIZES = {"vocab_size": 2048, "hidden_size": 256, "num_hidden_layers": 2, "rms_norm_eps": 1e-5}
_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}
CONFIGS = {
    "dense": transformers.LlamaConfig(
        **_SIZES, **_HEADS, intermediate_size=48, rope_theta=500000, dtype="bfloat16"
    ),
    "experts": transformers.Qwen3MoeConfig(
        **_SIZES | {"rms_norm_eps": 1e-6},
        **_HEADS,
        head_dim=16,
        moe_intermediate_size=16,
        num_experts=4,
        num_experts_per_tok=2,
        norm_topk_prob=True,
        rope_theta=1000000,
    ),
}


def _attention(self, q_THK, k_THK, v_THV, *, attention_metadata, scale=None, **_):
    """In place of a kernel for GPUs: causal within each document."""
    positions = torch.arange(len(q_THK))
    document = torch.bucketize(positions, attention_metadata.cu_seq_q[1:].long(), right=True)
    mask = (document[:, None] == document) & (positions[:, None] >= positions)
    heads_first = [tensor.transpose(0, 1) for tensor in (q_THK, k_THK, v_THV)]
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(*heads_first, attn_mask=mask, scale=scale, enable_gqa=True).transpose(0, 1)


VarlenInnerAttention.forward = _attention


def write_assets(folder, kind):
    """A tokenizer, the config, and text to train on."""
    vocabulary = {word: number for number, word in enumerate(["<s>", "</s>", *WORDS])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<s>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, bos_token="<s>", eos_token="</s>"
    )
    tokenizer.save_pretrained(folder)
    CONFIGS[kind].save_pretrained(folder)
    draw = random.Random(0)
    texts = (" ".join(draw.choices(WORDS, k=draw.randint(5, 30))) for _ in range(300))
    Path(folder, "text.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    return folder


def _small(module, function, **sizes):
    original = vars(module).setdefault(f"original{function}", getattr(module, function))

    def build(*, rope, **given):
        rope.dim = sizes.get("head_dim", 64)
        rope.scaling = "none"
        return original(rope=rope, **given | sizes)

    setattr(module, function, build)


def recipe(assets, output, steps, parallelism, **checkpointing):
    heads = {"n_layers": 2, "n_heads": 4, "n_kv_heads": 2}
    _small(llama3, "_build_llama3_layers", **heads, hidden_dim=48)
    experts = {"head_dim": 16, "moe_hidden_dim": 16, "num_experts": 4, "top_k": 2}
    _small(qwen3, "_build_qwen3_moe_layers", **heads, **experts)
    is_dense = json.loads(Path(assets, "config.json").read_text())["model_type"] == "llama"
    made = llama3_debugmodel if is_dense else qwen3_moe_debug
    config = made(LENGTH, parallelism=ParallelismConfig(**parallelism))
    DATASETS["c4_test"].source.load_dataset_kwargs.update(
        data_files=f"{assets}/text.jsonl", cache_dir=f"{assets}/cache"
    )
    config.hf_assets_path, config.dump_folder = str(assets), str(output)
    config.training.steps, config.training.disable_cuda_graphs = steps, True
    config.training.mixed_precision_param = "float32"
    config.model.local_compile_regions = []
    config.debug.seed = 0
    if checkpointing.pop("ema", False):
        config.optim.ema = EMA.Config(decays=[0.5])
    manager = checkpointing.pop("manager", tiepoint.torchtitan.CheckpointManager)
    config.checkpointer = manager.Config(**checkpointing)
    return config


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().clone()


def train(assets, output, steps, parallelism, checkpointing, ends_after=None, ending="error"):
    """One rank's part. It returns the steps that it made, and its weights before and after."""
    os.environ.update(LOCAL_RANK=str(dist.get_rank()), WORLD_SIZE=str(dist.get_world_size()))
    trainer = recipe(assets, output, steps, parallelism, **checkpointing).build()
    engine, made, found = trainer.engine, [], {}
    for module in (module for part in engine.model_parts for module in part.modules()):
        if isinstance(module, FSDPModule):
            module.set_force_sum_reduction_for_comms(True)  # gloo cannot scale as it sums.

    def weights():
        return {n: whole(t) for part in engine.model_parts for n, t in part.state_dict().items()}

    def load_checkpoint():
        type(engine).load_checkpoint(engine)
        found["loaded"] = weights()

    def save_checkpoint(last_step):
        made.append(engine.num_completed_steps)
        if made[-1] == ends_after and ending == "notice":
            os.kill(os.getpid(), checkpointing["options"]["stop_on"])
        type(engine).save_checkpoint(engine, last_step=last_step)
        if made[-1] == ends_after and ending == "error":
            raise InterruptedError

    engine.load_checkpoint, engine.save_checkpoint = load_checkpoint, save_checkpoint
    try:
        trainer.train()
    except (InterruptedError, tiepoint.Stopped):
        found["ended by"] = sys.exc_info()[0].__name__
        trainer.close()
    else:
        trainer.close()
    return found | {"steps": made, "weights": weights()}


def save_seed(assets, output, checkpointing):
    """As torchtitan's own main does. It returns the weights."""
    os.environ.update(LOCAL_RANK="0", WORLD_SIZE="1")
    config = recipe(assets, output, 1, {}, **checkpointing)
    config.create_seed_checkpoint, config.debug.seed = True, 7
    trainer = config.build()
    trainer.engine.save_checkpoint(last_step=True)
    trainer.close()
    return {name: whole(t) for name, t in trainer.engine.model_parts[0].state_dict().items()}


def logits_of(assets, weights, tokens):
    """Those of torchtitan's own model, in one process."""
    os.environ.update(LOCAL_RANK="0", WORLD_SIZE="1")
    config = recipe(assets, Path(assets, "unused"), 1, {})
    config.checkpointer = None
    trainer = config.build()
    (model,) = trainer.engine.model_parts
    # Its experts would compute in 16 bits, and transformers' do not.
    torch.Tensor.bfloat16 = lambda tensor: tensor
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            getattr(tensor, "_local_tensor", tensor).copy_(weights[name])
        model._skip_lm_head = False
        positions = torch.arange(len(tokens))
        metadata = model._get_attention_metadata(positions=positions)
        with trainer.engine.parallelism_context.activate_spmd():
            return whole(model.eval()(tokens, positions, metadata))
