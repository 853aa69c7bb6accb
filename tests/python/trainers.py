"""Trainers of tiny models, and ways to run them."""

import pytest
import transformers

import tiepoint
import training
from tiepoint.transformers import Trainer


class Stop(transformers.TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.step:
            raise InterruptedError


def trainer(folder, model="gpt2", seed=0, *, kind=Trainer, given=None, **changes):
    return kind(
        training.build(model, seed) if isinstance(model, str) else model,
        training.arguments(folder, **changes),
        train_dataset=training.examples(),
        **(given or {}),
    )


def stopped(one, step):
    one.add_callback(Stop(step))
    with pytest.raises(InterruptedError):
        one.train()


def trained(one, resume=None):
    one.train(resume_from_checkpoint=resume)
    return training.whole_weights(one.model)


def names(target):
    return [info.name for info in tiepoint.open(target).list()]
