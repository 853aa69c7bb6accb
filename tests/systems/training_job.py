"""FSDP2 training with loader workers, under torchrun or plain srun. It resumes where it can.

usage: training_job.py TARGET FOLDER

Rank 0 adds a line to FOLDER/steps as it starts, and after each step. Each rank writes its process
id to FOLDER/pid-RANK. The job goes slowly until FOLDER/last appears, with the number of the last
step. No step ends while FOLDER/hold exists. With FOLDER/hosts, the keepers hold parity.
"""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import tiepoint

target, folder = sys.argv[1], Path(sys.argv[2])
rank = int(os.environ.get("RANK") or os.environ["SLURM_PROCID"])
world_size = int(os.environ.get("WORLD_SIZE") or os.environ["SLURM_NTASKS"])
dist.init_process_group("gloo", rank=rank, world_size=world_size)
(folder / f"pid-{rank}").write_text(str(os.getpid()))


class Batches:
    def __getitem__(self, step):
        return torch.randn(4, 16, generator=torch.Generator().manual_seed(step * world_size + rank))


def log(line):
    if rank == 0:
        with (folder / "steps").open("a") as file:
            print(line, file=file)


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 33), nn.GELU(), nn.Linear(33, 16))
mesh = init_device_mesh("cpu", (world_size,))
for module in (model[0], model):
    fully_shard(module, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
state = {"model": model, "optimizer": optimizer}


def train(ckpt):
    batches = None
    for step in ckpt.steps(100_000, **state):
        if batches is None:
            log("start")
            steps = range(step, 100_000)
            batches = iter(
                torch.utils.data.DataLoader(Batches(), None, sampler=steps, num_workers=2)
            )
        batch = next(batches)
        (model(batch) - batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        log(step)
        while (folder / "hold").exists():
            time.sleep(0.1)
        if not (folder / "last").exists():
            time.sleep(0.3)
        elif step == int((folder / "last").read_text()):
            ckpt.save("last", **state, step=step)
            return


rescue = "hosts" if (folder / "hosts").exists() else True
try:
    with tiepoint.Checkpointer(target, keep_last=2, save_every=1000, rescue=rescue) as ckpt:
        train(ckpt)
finally:
    dist.destroy_process_group()
