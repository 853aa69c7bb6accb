"""What a repeated snapshot costs apart from its bytes, for models of real depth and no width."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import tiepoint
from bench import timing
from bench.results import Row, median
from bench.settings import Settings

_NARROW: dict[str, Any] = {
    "vocab_size": 32,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 4,
}
_CONFIGS: dict[str, dict[str, Any]] = {
    "snapshot_description": {"model_type": "llama", "num_hidden_layers": 80},
    "snapshot_description_experts": {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 48,
        "num_experts": 128,
        "moe_intermediate_size": 4,
    },
}


def repeated_snapshots(settings: Settings) -> list[Row]:
    """On one rank, since each describes its share by itself."""
    dist.init_process_group("gloo", f"file://{settings.folder}/description", rank=0, world_size=1)
    try:
        return [_row(name, settings) for name in _CONFIGS]
    finally:
        dist.destroy_process_group()


def _row(name: str, settings: Settings) -> Row:
    config = transformers.AutoConfig.for_model(**_CONFIGS[name], **_NARROW)
    model = transformers.AutoModelForCausalLM.from_config(config)
    mesh = init_device_mesh("cpu", (1,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()

    with tiepoint.Checkpointer(settings.folder / name, rescue=True) as ckpt:
        state: dict[str, Any] = {"optimizer": optimizer, "extra": {"scheduler": scheduler}}
        take = functools.partial(ckpt.snapshot, "timed", model, **state)
        overlapped = functools.partial(take, overlap=True)
        contenders = {
            "ours": timing.timed(take, before=scheduler.step),
            "overlap": timing.timed(overlapped, before=scheduler.step, after=ckpt.wait_copied),
        }
        if settings.peers:
            contenders["peer"] = timing.timed(lambda: get_state_dict(model, optimizer))
        times = timing.in_turn(contenders, settings.runs)
    details = {"with overlap, s": round(median(times["overlap"]), 4)}
    return Row(name, times["ours"], times["peer"], details=details)
