"""Under torchrun: resumes, and saves steps up to the last. The first launch stops after step 1.

usage: restarted_job.py TARGET SIGNALS [--group] [--job-id=ID]

In the folder SIGNALS, a worker of the first launch writes its process id to `waiting-NODE`, and
fails once `fail-NODE` appears. The workers that finish write `done-RANK`.
"""

import datetime
import os
import sys
import time
from pathlib import Path

import numpy as np

import tiepoint

target, signals, node = sys.argv[1], Path(sys.argv[2]), os.environ["TEST_NODE"]
job_id = next((word[9:] for word in sys.argv if word.startswith("--job-id=")), None)
if "--group" in sys.argv:
    import torch.distributed as dist

    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
    # In a store that outlives the workers, gloo would dial the addresses of the dead ones.
    dist.barrier()
    if dist.get_rank() == 0:
        store = dist.distributed_c10d._get_default_store()
        for key in store.list_keys():
            if not key.startswith("tiepoint/"):
                store.delete_key(key)


def save(ckpt, step):
    piece = tiepoint.Shard(np.full(1, step), (ckpt.world_size,), (ckpt.rank,))
    ckpt.save(f"step-{step}", {"w": piece}, step=step)


def wait_to_fail():
    (signals / f"pid-{node}").write_text(str(os.getpid()))
    (signals / f"pid-{node}").rename(signals / f"waiting-{node}")
    deadline = time.monotonic() + 240
    while not (signals / f"fail-{node}").exists() and time.monotonic() < deadline:
        time.sleep(0.05)
    os._exit(1)


def checkpointer():
    return tiepoint.Checkpointer(target, timeout=60, job_id=job_id)


with checkpointer() as first, checkpointer() as second:
    if first.latest() is None:
        save(second, 1)
        # This leaves a meeting half finished, where rank 0 does not wait for the others.
        if first.rank == 0 and os.environ["TORCHELASTIC_USE_AGENT_STORE"] == "True":
            unfinished = checkpointer()
        wait_to_fail()
    assert second.load().model["w"].tolist() == [1] * first.world_size
    save(first, 2)
with checkpointer() as third:
    save(third, 3)
(signals / f"done-{third.rank}").write_text(os.environ["TORCHELASTIC_RESTART_COUNT"])
if "--group" in sys.argv:
    dist.barrier()
    dist.destroy_process_group()
