"""Awkward modules and optimizers through accelerate, with its own save_state as the control."""

import accelerate
import pytest
import torch
from torch import nn

import awkward_jobs as jobs
import training
from checks import assert_same
from ranks import in_processes
from tiepoint.accelerate import load_state, save_state

pytestmark = [
    pytest.mark.usefixtures("forget_the_accelerator"),
    pytest.mark.filterwarnings("ignore:.*weight_norm:FutureWarning"),
]


def train(case, folder, first, last, *, stock):
    apart = accelerate.DistributedDataParallelKwargs(broadcast_buffers=False)
    accelerator = accelerate.Accelerator(cpu=True, kwargs_handlers=[apart])
    model = accelerator.prepare(inner := case.model(first))
    optimizers = list(map(accelerator.prepare_optimizer, case.optimizers(inner)))
    if first and stock:
        accelerator.load_state(folder / str(first), load_kwargs={"weights_only": False})
    elif first:
        load_state(accelerator, folder / str(first))
    for batch in [*case.batches()] * (last - first):
        accelerator.backward(jobs.loss_of(model, batch))
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()
    save = accelerate.Accelerator.save_state if stock else save_state
    save(accelerator, folder / str(last), safe_serialization=False)
    return jobs.outcome(inner)


@pytest.mark.parametrize("name", jobs.ALONE)
def test_a_job_resumes_as_with_accelerates_own_files(folder, name):
    jobs.check_beside_stock(train, name, folder)


def each_rank(folder):
    training.as_launched()
    jobs.check_each_rank(train, folder)


def with_own_losses(folder):
    training.as_launched()
    accelerator = accelerate.Accelerator(cpu=True)
    optimizer = torch.optim.Adam((model := nn.Linear(2, 2)).parameters())
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
    accelerator.prepare(model, optimizer, plateau)
    plateau.step(1.0 + accelerator.process_index)
    save_state(accelerator, folder / "a")
    plateau.best = 9
    load_state(accelerator, folder / "a")
    return plateau.best


def test_the_first_rank_speaks_for_a_scheduler(folder):
    assert in_processes(2, with_own_losses, folder) == [1, 1]


def test_each_rank_gets_its_own_state_back(folder):
    in_processes(2, each_rank, folder)


def spanning_job(seed, sharded=False):
    """One optimizer for two models, and one for a parameter of neither."""
    torch.manual_seed(seed)
    options = {}
    if sharded:
        training.as_launched()
        training.allow_fsdp_on_the_cpu()
        options["fsdp_plugin"] = accelerate.FullyShardedDataParallelPlugin(fsdp_version=2)
    accelerator = accelerate.Accelerator(cpu=True, **options)
    models, scale = [nn.Linear(4, 4), nn.Linear(4, 4)], nn.Parameter(torch.rand(()))
    for model in models:
        accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0))
    groups = [parameter for model in models for parameter in model.parameters()], [scale]
    optimizers = [accelerator.prepare_optimizer(torch.optim.Adam(one, lr=0.1)) for one in groups]

    def step():
        for batch in torch.arange(24.0).reshape(2, 3, 4):
            (models[1](models[0](batch)) * scale).square().mean().backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        return [*map(training.whole_weights, models), scale.detach().clone()]

    return accelerator, step


def save_sharded(path):
    accelerator, step = spanning_job(0, sharded=True)
    step()
    save_state(accelerator, path)
    expected = step()
    accelerator, step = spanning_job(1, sharded=True)
    load_state(accelerator, path)
    assert_same(step(), expected)
    return expected


def test_optimizers_of_several_models_or_of_none_resume_on_other_ranks(folder):
    expected, _ = in_processes(2, save_sharded, folder / "a")
    accelerator, step = spanning_job(2)
    load_state(accelerator, folder / "a")
    assert_same(step(), expected)


def test_an_optimizer_is_loaded_when_a_hook_takes_its_model_over(folder):
    accelerator, step = spanning_job(0)
    step()
    save_state(accelerator, folder / "a")
    resumed, _ = spanning_job(1)
    resumed.register_load_state_pre_hook(lambda models, _: models.clear())
    load_state(resumed, folder / "a")
    assert_same(*([one.state_dict() for one in a._optimizers] for a in (resumed, accelerator)))
