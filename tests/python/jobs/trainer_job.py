"""A Trainer script in which nothing but the import tells Tiepoint from the stock Trainer."""

import argparse
import importlib
import os
import signal

import torch
import transformers

import training

parser = argparse.ArgumentParser()
parser.add_argument("package", choices=["transformers", "tiepoint.transformers"])
parser.add_argument("kind")
parser.add_argument("output_dir")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--kill-at", type=int)
parser.add_argument("--resume", action="store_true")
parser.add_argument("--fsdp", action="store_true")
options = parser.parse_args()
Trainer = importlib.import_module(options.package).Trainer


class Kill(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == options.kill_at:
            os.kill(os.getpid(), signal.SIGKILL)


sharding = {}
if options.fsdp:
    training.allow_fsdp_on_the_cpu()
    os.environ["FSDP_VERSION"] = "2"
    sharding = {"fsdp": "full_shard", "fsdp_config": {"version": 2}}
trainer = Trainer(
    training.build(options.kind, options.seed),
    training.arguments(options.output_dir, **sharding),
    train_dataset=training.examples(),
    callbacks=[Kill()],
)
trainer.train(resume_from_checkpoint=options.resume)
trainer.save_model()

is_sharded = {type(p).__name__ == "DTensor" for p in trainer.model.parameters()}
assert is_sharded == {options.fsdp} and trainer.args.world_size == int(os.environ["WORLD_SIZE"])
final = training.whole_weights(trainer.model)
if trainer.is_world_process_zero():
    torch.save(final, os.path.join(options.output_dir, "final.pt"))
trainer.accelerator.end_training()
