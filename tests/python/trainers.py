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


class At(transformers.TrainerCallback):
    """Calls `action` at the end of a step, before its save."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.step:
            self.action()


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


def resumed_step(folder, resume=True, target=None, **changes):
    steps = []

    class Note(transformers.TrainerCallback):
        def on_train_begin(self, args, state, control, **_):
            steps.append(state.global_step)
            raise InterruptedError

    given = {"callbacks": [Note()], "checkpointer": target}
    with pytest.raises(InterruptedError):
        trainer(folder, given=given, **changes).train(resume)
    return steps[0]


def names(target):
    return [info.name for info in tiepoint.open(target).list()]
