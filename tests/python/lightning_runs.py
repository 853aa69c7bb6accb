"""A small LightningModule, and Trainers for it."""

import os

import lightning
import torch
import torch.distributed as dist
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.distributed.fsdp import fully_shard

from training import as_launched, whole_weights


class Net(lightning.LightningModule):
    def __init__(self, width=5, seed=0):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(seed)
        self.layers = nn.Sequential(nn.Linear(3, width), nn.Linear(width, 3, bias=False))

    def configure_model(self):
        if self._trainer and self.device_mesh is not None and not hasattr(self.layers, "reshard"):
            fully_shard(self.layers, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch):
        loss = (self.layers(batch) - batch).square().mean()
        self.log("loss", loss)
        return loss

    def test_step(self, batch):
        self.log("loss", self.layers(batch).sum())

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.1)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


def data():
    """The same on all ranks, so that 1, 2 and 4 of them have equal gradients."""
    batches = torch.rand(2, 4, 3, generator=torch.Generator().manual_seed(0))
    return torch.utils.data.DataLoader(batches, batch_size=None)


def make(strategy, folder, epochs, *callbacks, **options):
    devices = dist.get_world_size() if dist.is_initialized() else 1
    return lightning.Trainer(
        strategy=strategy,
        accelerator="cpu",
        devices=devices,
        max_epochs=epochs,
        callbacks=[ModelCheckpoint(folder, **options), *callbacks],
        logger=False,
        use_distributed_sampler=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )


def fit(trainer, model, path=None):
    trainer.fit(model, data(), ckpt_path=path)
    return whole_weights(model)


def listed(folder):
    return sorted(path.name for path in folder.glob("[!.]*"))


def launched(kind, **options):
    as_launched()
    os.environ["MASTER_PORT"] = "1"  # The process group is there already.
    if "Parallel" not in kind.__name__:
        return kind(cluster_environment=LightningEnvironment(), **options)
    return kind(data_parallel_size=dist.get_world_size(), tensor_parallel_size=1, **options)
