"""Modules and optimizers that go beyond plain names, in our Trainer beside the stock one."""

import functools
import warnings

import pytest
import torch
import transformers
from torch import nn

import awkward
import training
from checks import assert_same, weights
from ranks import in_processes
from tiepoint.transformers import Trainer

pytestmark = pytest.mark.usefixtures("forget_the_accelerator")

STOCK = transformers.Trainer
ROWS = [{"x": x} for x in torch.rand(24, 4, generator=torch.Generator().manual_seed(0))]


class WithLoss(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.first, self.inner = nn.Linear(4, 4), inner

    def forward(self, x):
        return {"loss": (self.inner(self.first(x)) - x).square().mean()}


class Renewing(nn.Linear):
    """A post-hook makes its weight anew."""

    def __init__(self):
        super().__init__(4, 4)
        self.register_load_state_dict_post_hook(self.renew)

    @staticmethod
    def renew(module, _):
        module.weight = nn.Parameter(module.weight.detach().clone())


class Mastered(torch.optim.SGD):
    """It trains copies that it makes at first, and does not save."""

    def __init__(self, groups, lr):
        super().__init__(groups, lr=lr)
        self.copies = {p: p.detach().clone() for g in self.param_groups for p in g["params"]}

    def step(self, closure=None):
        for parameter, copy in self.copies.items():
            parameter.data.copy_(copy.sub_(parameter.grad, alpha=self.param_groups[0]["lr"]))


linear = functools.partial(nn.Linear, 4, 4)
# The module that saves, the one that resumes, and the optimizer.
CASES = {
    "a cached inverse": (awkward.Cached, awkward.Cached, torch.optim.Adam),
    "weight_g and weight_v": (awkward.OldNormed, awkward.Normed, torch.optim.Adam),
    "a fused parameter": (awkward.Fused, awkward.Fused, torch.optim.Adam),
    "a renewed parameter": (Renewing, Renewing, torch.optim.Adam),
    "an averaging wrapper": (linear, linear, awkward.Averaging),
    "odd state": (linear, linear, awkward.Odd),
    "unsaved copies": (linear, linear, Mastered),
}


def launch(kind, folder, module, optimizer, until, seed, prepare=None, **changes):
    """Trains to a step, from the folder's checkpoint if it has one. The best step is the second."""

    class Judged(kind):
        def evaluation_loop(self, *given, **named):
            output = super().evaluation_loop(*given, **named)
            output.metrics["eval_loss"] = abs(self.state.global_step - 2)
            return output

    torch.manual_seed(seed)
    settings = {"eval_strategy": "steps", "eval_steps": 2, "lr_scheduler_type": "constant"}
    # With it, DDP sums in the same order in a process's first step as in the later ones.
    settings["ddp_find_unused_parameters"] = True
    model = WithLoss(module())
    one = Judged(
        model,
        training.arguments(folder, max_steps=until, **settings, **changes),
        train_dataset=ROWS,
        eval_dataset=ROWS[:2],
        optimizer_cls_and_kwargs=(optimizer, {"lr": 0.01}),
    )
    if prepare:
        prepare(one)
    one.train(seed > 0)
    return model


def outcome(model):
    return weights(model), model.eval()(ROWS[0]["x"][None])["loss"].detach()


@pytest.mark.parametrize("is_best", [False, True], ids=["last", "best"])
@pytest.mark.parametrize("case", CASES)
def test_it_resumes_twice_as_the_stock_trainer_does(tmp_path, case, is_best):
    first, later, optimizer = CASES[case]

    def run(kind, folder):
        for seed, module in enumerate([first, later, later]):
            until, best = 2 * seed + 2, {"load_best_model_at_end": is_best and seed == 2}
            best |= {"metric_for_best_model": "loss"}
            model = launch(kind, folder, module, optimizer, until, seed, **best)
        return outcome(model)

    ours = run(Trainer, tmp_path / "ours")
    if case == "odd state":
        # The stock Trainer's torch.load refuses it, so an unbroken run is the control.
        expected = outcome(launch(STOCK, tmp_path / "s", first, optimizer, 2 if is_best else 6, 0))
    else:
        expected = run(STOCK, tmp_path / "stock")
    assert_same(ours, expected)


class Counting(nn.Linear):
    """Each rank has a buffer of its own."""

    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("seen", torch.zeros(4))

    def forward(self, x):
        self.seen += x.detach().sum(0) * self.training
        return super().forward(x) + self.seen / 100


def drifting(one):
    class Drift(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 1 and args.process_index == 1:
                one.model.first.bias.data.view(torch.int32)[0] ^= 1

    one.add_callback(Drift())


ON_RANKS = {
    "dealt momentum": (linear, awkward.Dealt, {}),
    "buffers": (Counting, torch.optim.Adam, {"ddp_broadcast_buffers": False}),
    "drift": (linear, torch.optim.Adam, {"prepare": drifting}),
}


def on_a_rank(folder):
    training.as_launched()
    results = {}
    for case, (module, optimizer, options) in ON_RANKS.items():
        run = functools.partial(launch, module=module, optimizer=optimizer, **options)
        expected = outcome(run(STOCK, folder / case / "stock", until=6, seed=0))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* differ")
            for seed in range(3):
                model = run(Trainer, folder / case / "ours", until=2 * seed + 2, seed=seed)
        assert_same(outcome(model), expected, case)
        results[case] = expected[0]
    return results


def test_each_rank_gets_its_own_state_back(folder):
    first, second = in_processes(2, on_a_rank, folder)
    assert not torch.equal(first["buffers"]["inner.seen"], second["buffers"]["inner.seen"])
    assert not torch.equal(first["drift"]["first.bias"], second["drift"]["first.bias"])
