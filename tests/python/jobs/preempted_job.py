"""Under torchrun: trains with FSDP2 and a snapshot at every step, and kills itself now and then.

usage: preempted_job.py TARGET FOLDER loop|trainer [STEP:RANK...]

Each of those ranks dies once, in that step. In FOLDER, `steps` lists the steps that rank 0 has
begun, and `final.pt` gets the weights.
"""

import datetime
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import tiepoint
import training
from models import tiny, tokens
from trainers import trainer

STEPS = 12
target, folder, kind = sys.argv[1], Path(sys.argv[2]), sys.argv[3]
dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
rank = dist.get_rank()


def begin(step):
    if rank == 0:
        with (folder / "steps").open("a") as steps:
            print(step, file=steps)


def perhaps_die(step):
    if f"{step}:{rank}" in sys.argv and not (mark := folder / f"killed-{step}").exists():
        mark.touch()
        os.kill(os.getpid(), signal.SIGKILL)


def loop():
    model = fully_shard(tiny("llama"), mesh=init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    with tiepoint.Checkpointer(target, save_every=5, rescue=True, timeout=60) as ckpt:
        done = ckpt.load("latest", model, optimizer=optimizer).info.step if ckpt.latest() else 0
        for step in range(done + 1, STEPS + 1):
            begin(step)
            # As in real training, a save has ended well before the next snapshots.
            if step % 5 == 1:
                ckpt.wait()
            model(tokens(step + rank), labels=tokens(step + rank)).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            perhaps_die(step)
            take = ckpt.save_async if ckpt.should_save(step) else ckpt.snapshot
            take(f"step-{step}", model, optimizer=optimizer, step=step, overlap=True)
    return model


class Steps(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        begin(state.global_step + 1)

    def on_step_end(self, args, state, control, **_):
        perhaps_die(state.global_step)


def with_trainer():
    training.allow_fsdp_on_the_cpu()
    given = {"callbacks": [Steps()], "checkpointer": {"target": target, "rescue": True}}
    sharding = {"fsdp": True, "fsdp_config": {"version": 2}}
    one = trainer(folder, "llama", given=given, max_steps=STEPS, save_steps=5, **sharding)
    one.train(resume_from_checkpoint=any(folder.glob("killed-*")))
    return one.model


final = training.whole_weights(loop() if kind == "loop" else with_trainer())
if rank == 0:
    torch.save(final, folder / "final.pt")
dist.barrier()
dist.destroy_process_group()
