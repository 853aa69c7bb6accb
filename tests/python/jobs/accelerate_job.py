"""Trains a plain module around RoBERTa under `accelerate launch`, and resumes it."""

import sys

import accelerate
import pytest
import safetensors.torch
import torch

import tiepoint
from checks import assert_same, on_disk, weights
from models import tiny, tokens


class SplitHead(torch.nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.model = tiny("roberta", seed)
        self.head = torch.nn.Linear(self.model.config.vocab_size, 2)

    def forward(self, batch):
        return self.head(self.model(batch).logits).square().mean()


def prepared(seed):
    model = SplitHead(seed)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    return accelerator.prepare(model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 3))


def train(model, optimizer, scheduler, steps):
    for step in steps:
        accelerator.backward(model(tokens(10 * step + accelerator.process_index)))
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()


accelerator = accelerate.Accelerator(cpu=True)
model, optimizer, scheduler = prepared(seed=0)
assert isinstance(model, torch.nn.parallel.DistributedDataParallel)
with pytest.raises(RuntimeError, match="share memory"):
    safetensors.torch.save(model.state_dict())

with tiepoint.Checkpointer(sys.argv[1]) as ckpt:
    train(model, optimizer, scheduler, range(2))
    info = ckpt.save("a", model, optimizer=optimizer, extra={"scheduler": scheduler})
    assert sorted(info.ties) == [
        ["model.lm_head.bias", "model.lm_head.decoder.bias"],
        ["model.roberta.embeddings.word_embeddings.weight", "model.lm_head.decoder.weight"],
    ]
    expected = weights(model.module)
    del expected["model.lm_head.decoder.bias"], expected["model.lm_head.decoder.weight"]
    assert_same(on_disk(info), expected)

    resumed = prepared(seed=1)
    ckpt.load("a", resumed[0], optimizer=resumed[1], extra={"scheduler": resumed[2]})

roberta = resumed[0].module.model
assert roberta.lm_head.decoder.weight is roberta.roberta.embeddings.word_embeddings.weight
assert roberta.lm_head.decoder.bias is roberta.lm_head.bias
train(model, optimizer, scheduler, range(2, 4))
train(*resumed, range(2, 4))
assert_same(weights(resumed[0]), weights(model))
accelerator.end_training()
