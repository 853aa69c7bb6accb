"""Awkward modules and optimizers through Lightning's Trainer and Fabric."""

import dataclasses
import functools

import lightning
import pytest
import torch
import torch.distributed as dist
from lightning.fabric import strategies as fabrics
from lightning.pytorch import strategies as trainers

import awkward_jobs as jobs
import tiepoint
import tiepoint.lightning as ours
from checks import assert_same
from lightning_runs import launched, make
from ranks import in_processes

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning")


class Module(lightning.LightningModule):
    def __init__(self, case, epoch):
        super().__init__()
        self.case, self.model, self.automatic_optimization = case, case.model(epoch), False

    def training_step(self, batch):
        self.manual_backward(jobs.loss_of(self.model, batch))
        own = self.optimizers()
        for optimizer in own if isinstance(own, list) else [own]:
            optimizer.step()
        self.zero_grad()

    def configure_optimizers(self):
        return self.case.optimizers(self.model)


class Looking(Module):
    """Its hook makes Lightning's own code load the optimizers."""

    def on_load_checkpoint(self, checkpoint):
        assert checkpoint["optimizer_states"][0]


def strategy_of(alone, on_ranks):
    return launched(on_ranks, broadcast_buffers=False) if dist.is_initialized() else alone()


def with_trainer(case, folder, first, last, *, stock, kind=Module):
    source = trainers if stock else ours
    strategy = strategy_of(source.SingleDeviceStrategy, source.DDPStrategy)
    trainer, module = make(strategy, folder, last, filename=str(last)), kind(case, first)
    batches = torch.utils.data.DataLoader(case.batches(), batch_size=None)
    path = folder / f"{first}.ckpt" if first else None
    trainer.fit(module, batches, ckpt_path=path, weights_only=not stock)
    return jobs.outcome(module.model)


def with_fabric(case, folder, first, last, *, stock):
    kinds = ours.FabricSingleDeviceStrategy, ours.FabricDDPStrategy
    strategy = strategy_of(
        *((fabrics.SingleDeviceStrategy, fabrics.DDPStrategy) if stock else kinds)
    )
    devices = dist.get_world_size() if dist.is_initialized() else 1
    fabric = lightning.Fabric(strategy=strategy, accelerator="cpu", devices=devices)
    fabric.launch()
    model = fabric.setup_module(inner := case.model(first))
    optimizers = [
        fabric.setup_optimizers(one) if isinstance(one, torch.optim.Optimizer) else one
        for one in case.optimizers(inner)
    ]
    state = {"model": model} | {f"optimizer {n}": one for n, one in enumerate(optimizers)}
    if first:
        fabric.load(folder / str(first), state, weights_only=not stock)
    for batch in [*case.batches()] * (last - first):
        fabric.backward(jobs.loss_of(model, batch))
        for optimizer in optimizers:
            optimizer.step()
        inner.zero_grad()
    fabric.save(folder / str(last), state)
    return jobs.outcome(inner)


each_framework = pytest.mark.parametrize(
    "train",
    [with_trainer, functools.partial(with_trainer, kind=Looking), with_fabric],
    ids=["Trainer", "Trainer with a hook", "Fabric"],
)


@each_framework
@pytest.mark.parametrize("name", jobs.ALONE)
def test_a_job_resumes_as_with_lightnings_own_files(folder, train, name):
    jobs.check_beside_stock(train, name, folder)


@each_framework
def test_each_rank_gets_its_own_state_back(folder, train):
    in_processes(2, jobs.check_each_rank, train, folder)


@each_framework
def test_dealt_state_goes_from_one_rank_to_two_and_back(folder, train):
    case = dataclasses.replace(jobs.ON_RANKS["dealt"], has_own_data=False)
    expected = train(case, folder / "unbroken", 0, 4, stock=True)
    train(case, folder, 0, 1, stock=False)
    for epoch in (1, 2):
        in_processes(2, functools.partial(train, stock=False), case, folder, epoch, epoch + 1)
    assert_same(train(case, folder, 3, 4, stock=False), expected)


def test_a_checkpointer_takes_fabrics_wrapped_optimizer(folder):
    results = []
    for epoch in range(2):
        fabric, model = lightning.Fabric(accelerator="cpu"), jobs.Case().model(epoch)
        optimizer = fabric.setup_optimizers(torch.optim.Adam(model.parameters()))
        with tiepoint.Checkpointer(folder) as ckpt:
            if epoch:
                ckpt.load("a", model, optimizer=optimizer)
            else:
                jobs.loss_of(model, jobs.Case().batches()[0]).backward()
                optimizer.step()
                ckpt.save("a", model, optimizer=optimizer)
        results.append(optimizer.state_dict())
    assert_same(*results)
