"""Runs the README's first example as it is written, in the current folder.

usage: torchrun ... readme_job.py [MISHAP STEP]

The mishap is "notice", "kill" or "exception". Rank 0 adds each step that it completes to the file
`steps`, and "finished" once the code after the loop has run.
"""

import multiprocessing
import os
import random
import signal
import subprocess
import sys

import numpy as np
import torch
import torch.distributed as dist

from manual import ROOT, blocks
from models import tiny
from training import examples


def note(line):
    with open("steps", "a") as file:
        print(line, file=file)


def train(mishap=None, at=0):
    rank, world_size = dist.get_rank(), dist.get_world_size()
    multiprocessing.set_start_method("fork", force=True)
    model = tiny("gpt2", n_layer=1).train()
    assert model.config.resid_pdrop > 0
    if world_size > 1:
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 7, 0.9)
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(rank)

    def train_one_step(batch):
        step = scheduler.last_epoch + 1
        (model(**batch).loss * (random.random() + np.random.rand())).backward()
        optimizer.step()
        if step == int(at):
            assert os.getpgrp() == os.getpid(), "the launcher gives each rank a process group"
            if mishap == "exception":
                raise KeyError(step)
            if rank == world_size - 1 and mishap == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            if rank == world_size - 1:
                # As torchrun sends it: from outside, and to the loader's workers too.
                subprocess.run(f"kill -TERM -{os.getpgrp()}", shell=True, start_new_session=True)
        optimizer.zero_grad()
        scheduler.step()
        if rank == 0:
            note(step)

    own = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "dataset": examples(700)}
    exec(blocks(ROOT / "README.md")[0], own | {"train_one_step": train_one_step})
    if rank == 0:
        note("finished")
    torch.save(model.state_dict(), f"weights-{rank}")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    train(*sys.argv[1:])
    dist.destroy_process_group()
