"""usage: page_job.py RUN LAST [spike=STEP] [kill=STEP] [hold=STEP]

Trains a toy model in NumPy. At the step to hold, it waits for a line of input.
"""

import os
import signal
import sys
import time

import numpy as np

import tiepoint

run, last, *rest = sys.argv[1:]
at = {event: int(step) for event, step in (word.split("=") for word in rest)}
random = np.random.default_rng(0)
shapes = {"attention.qkv": (384, 128), "attention.out": (128, 128), "mlp.up": (512, 128)}
model = {
    f"layers.{layer}.{name}.weight": random.normal(0, 0.02 + 0.01 * layer, shape).astype(np.float32)
    for layer in range(4)
    for name, shape in shapes.items()
}
model["embed.weight"] = model["head.weight"] = random.normal(0, 0.02, (2000, 128)).astype(
    np.float32
)
extra = {"moments": np.zeros(1_800_000, np.float32), "excess": 0.0}
metrics = {}

with tiepoint.Checkpointer(run, save_every=10, rescue=True, keep_state=8) as ckpt:
    for step in ckpt.steps(int(last), model, extra=extra, metrics=metrics):
        if step == at.get("kill"):
            os.kill(os.getpid(), signal.SIGKILL)
        if step == at.get("hold"):
            print("holding", flush=True)
            sys.stdin.readline()
        for tensor in model.values():
            tensor *= 1 + random.normal(0.003, 0.004)
        if step >= at.get("spike", np.inf):
            model["layers.2.attention.qkv.weight"][:2] *= 1.2
            model["layers.2.attention.out.weight"] *= 1.05
            extra["excess"] += 0.09
        metrics["loss"] = 2 + 5 * np.exp(-step / 45) + extra["excess"] + random.normal(0, 0.03)
        metrics["learning_rate"] = 3e-4 * min(step / 30, np.cos(step / 160))
        time.sleep(0.01)
