"""Trains a small language model with FSDP2 on the CPU, and resumes it on any number of ranks.

    ./dev run torchrun --nproc-per-node 4 examples/train_fsdp2.py out/fsdp2 --kill-in 12
    ./dev run torchrun --nproc-per-node 3 examples/train_fsdp2.py out/fsdp2

The first job is killed in step 12, and has last saved step 10. Its keeper commits the snapshot of
step 11, from which the second goes on. On a SIGTERM, the ranks save and exit with the status 75.
"""

import argparse
import os
import signal

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, LlamaConfig

import tiepoint

parser = argparse.ArgumentParser()
parser.add_argument("target", help="a folder, s3://BUCKET/PREFIX or grpc://HOST:PORT/RUN")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--kill-in", type=int, help="die without warning in this step")
arguments = parser.parse_args()

dist.init_process_group("gloo")
rank, world_size = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
sizes = {"vocab_size": 101, "hidden_size": 32, "intermediate_size": 70, "num_attention_heads": 2}
config = LlamaConfig(**sizes, num_hidden_layers=2, tie_word_embeddings=True)
model = AutoModelForCausalLM.from_config(config)
mesh = init_device_mesh("cpu", (world_size,))
for module in (*model.model.layers, model):
    fully_shard(module, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, arguments.steps)
# It learns to count. The ranks share each step's 12 sequences, however many they are.
sequences = (torch.arange(120)[:, None] + torch.arange(16)) % 101
data = tiepoint.data.Loader(sequences, batch_size=max(12 // world_size, 1), shuffle=True)


def train(batch: torch.Tensor) -> float:
    loss = model(batch, labels=batch).loss
    loss.backward()
    optimizer.step()
    scheduler.step()
    optimizer.zero_grad()
    total = loss.detach()
    dist.all_reduce(total)
    return total.item() / world_size


extra = {"scheduler": scheduler, "data": data}
metrics: dict[str, float] = {}
with tiepoint.Checkpointer(arguments.target, keep_last=2, save_every=5, rescue=True) as ckpt:
    for step in ckpt.steps(
        arguments.steps, model, optimizer=optimizer, extra=extra, metrics=metrics
    ):
        metrics["loss"] = train(data.next())
        if rank == 0:
            print(f"step {step} on {world_size} ranks: loss {metrics['loss']:.4f}", flush=True)
        if step == arguments.kill_in:
            os.kill(os.getpid(), signal.SIGKILL)
    latest = ckpt.latest()

if rank == 0 and latest and os.path.isdir(latest.path):
    AutoModelForCausalLM.from_pretrained(latest.path)
    print(f"from_pretrained opens {latest.path}")
dist.destroy_process_group()
