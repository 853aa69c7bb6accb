"""Megatron Core's GPT, its schedules and its optimizer, which are told that the CPU is a GPU."""

import contextlib
import functools
from unittest import mock

import torch
import transformers
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.common.embeddings import RotaryEmbedding
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig

import tiepoint
import tiepoint.megatron
from ranks import PRELOADED

PRELOADED.append(__name__)
LENGTH, WORDS = 8, 50
_SIZES = {
    "vocab_size": WORDS,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 6,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000,
}
_EXPERTS = {"num_experts_per_tok": 2, **_SIZES}
CONFIGS = {
    "llama": transformers.LlamaConfig(**_SIZES),
    "qwen2": transformers.Qwen2Config(**_SIZES, tie_word_embeddings=True),
    "qwen3": transformers.Qwen3Config(**_SIZES, head_dim=8),
    "qwen3_moe": transformers.Qwen3MoeConfig(
        **_EXPERTS, num_experts=4, moe_intermediate_size=12, norm_topk_prob=True
    ),
    "mixtral": transformers.MixtralConfig(**_EXPERTS, num_local_experts=6),
}


class OnTheCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, _, given=(), named=None):
        named = {k: "cpu" if k == "device" else v for k, v in (named or {}).items()}
        return function(*given, **named)


def _all_to_all(output, given, output_split_sizes=None, input_split_sizes=None, **named):
    """Megatron makes numbers of these sizes only when it fetches them from a GPU."""
    sizes = (
        None if one is None else one.tolist() for one in (output_split_sizes, input_split_sizes)
    )
    return torch.distributed.distributed_c10d.all_to_all_single(output, given, *sizes, **named)


def pretend_to_have_a_gpu():
    torch.distributed.all_to_all_single = _all_to_all
    torch.cuda.current_device = lambda: "cpu"
    for name in ("Stream", "current_stream", "stream", "synchronize"):
        setattr(torch.cuda, name, mock.MagicMock())
    torch.Tensor.cuda = lambda tensor, *_, **__: tensor
    torch.Tensor.type = lambda t, *new: (
        t.to(*new) if new else f"torch.cuda.{'Float' if t.itemsize == 4 else 'BFloat16'}Tensor"
    )
    tensor_parallel.random.CudaRNGStatesTracker.fork = lambda *_: contextlib.nullcontext()
    RotaryEmbedding.forward = lambda self, length, *_, **__: self.get_emb(length)


def gpt(kind, seed, tensor_size=1, pipeline_size=1, expert_size=1):
    pretend_to_have_a_gpu()
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(
        tensor_size, pipeline_size, expert_model_parallel_size=expert_size
    )
    published = CONFIGS[kind]
    experts = getattr(published, "num_local_experts", None)
    config = TransformerConfig(
        num_layers=published.num_hidden_layers,
        hidden_size=published.hidden_size,
        ffn_hidden_size=published.intermediate_size,
        num_attention_heads=published.num_attention_heads,
        num_query_groups=published.num_key_value_heads,
        kv_channels=getattr(published, "head_dim", None),
        num_moe_experts=experts,
        moe_ffn_hidden_size=getattr(published, "moe_intermediate_size", None),
        moe_token_dispatcher_type="alltoall",
        normalization="RMSNorm",
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        add_qkv_bias=kind == "qwen2",
        qk_layernorm=kind.startswith("qwen3"),
        hidden_dropout=0,
        attention_dropout=0,
        init_method_std=0.2,
        use_cpu_initialization=True,
        tensor_model_parallel_size=tensor_size,
        pipeline_model_parallel_size=pipeline_size,
        expert_model_parallel_size=expert_size,
        pipeline_dtype=torch.float32,
        batch_p2p_comm=False,
        finalize_model_grads_func=finalize_model_grads,
    )
    torch.manual_seed(seed)
    spec = get_gpt_layer_local_spec(
        experts, qk_layernorm=config.qk_layernorm, normalization="RMSNorm"
    )
    return GPTModel(
        config,
        spec,
        # Megatron pads it to a multiple that depends on the tensor parallelism.
        -(-WORDS // (8 * tensor_size)) * 8 * tensor_size,
        LENGTH,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        share_embeddings_and_output_weights=published.tie_word_embeddings,
        position_embedding_type="rope",
    )


def tokens(seed):
    return torch.randint(WORDS, (2, LENGTH), generator=torch.Generator().manual_seed(seed))


def _forward(model, batch, **named):
    future = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool).triu(1)
    return model(batch, torch.arange(LENGTH).expand_as(batch), future, **named)


def _run(model, forward_step, *, forward_only):
    return get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=None,
        model=[model],
        num_microbatches=1,
        seq_length=LENGTH,
        micro_batch_size=2,
        forward_only=forward_only,
        collect_non_loss_data=forward_only,
    )


def _logits(model):
    """On the last stage, those of the words that are no padding."""

    def forward_step(_, model):
        output = _forward(model, tokens(0), runtime_gather_output=True)
        return output, lambda logits, non_loss_data: logits[..., :WORDS].clone()

    with torch.no_grad():
        return next(iter(_run(model, forward_step, forward_only=True)), None)


def _loss_step(batch, _, model):
    return _forward(model, batch, labels=batch.roll(-1, 1)), lambda loss: (loss.mean(), {})


def train(folder, kind, last, layout):
    """One rank's part. It resumes, and saves each step. It returns the logits before and after."""
    is_fresh = not folder.exists()
    torch.distributed.barrier()
    model = gpt(kind, 0 if is_fresh else 1, *layout)
    # In training mode, experts under tensor parallelism insist on sequence parallelism, whose norms
    # need a GPU. There is no dropout, so the steps are the same.
    model.eval()
    with OnTheCpu():
        wrapped = DistributedDataParallel(model.config, DistributedDataParallelConfig(), model)
        optimizer = get_megatron_optimizer(OptimizerConfig(lr=0.01, clip_grad=0), [wrapped])

    def state(**named):
        of_model = model.sharded_state_dict()
        return {"model": of_model, "optimizer": optimizer.sharded_state_dict(of_model, **named)}

    def step(number):
        wrapped.zero_grad_buffer()
        optimizer.zero_grad()
        with OnTheCpu():
            _run(wrapped, functools.partial(_loss_step, tokens(number)), forward_only=False)
            optimizer.step()

    with tiepoint.Checkpointer(folder) as ckpt:
        done = 0
        if not is_fresh:
            # Without Apex, Megatron can describe only an optimizer that has taken a step.
            step(0)
            loaded = tiepoint.megatron.load(ckpt, "latest", state(is_loading=True))
            model.load_state_dict(loaded["model"])
            optimizer.load_state_dict(loaded["optimizer"])
            done = loaded["iteration"]
        with OnTheCpu():
            before = _logits(model)
        for number in range(done + 1, last + 1):
            step(number)
            saved = state() | {"iteration": number}
            tiepoint.megatron.save_async(ckpt, f"step-{number}", saved, config=CONFIGS[kind])
    with OnTheCpu():
        return before, _logits(model)
