"""What needs torchao beside a GPU. `./dev test cuda` installs that for this file alone, since
transformers would import it in every other test."""

import torch
from on_gpu import assert_bits
from torch import nn
from torchao.optim import CPUOffloadOptimizer


def job(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 64)).to("cuda")
    return model, CPUOffloadOptimizer(model.parameters(), lr=0.01)


def train(model, optimizer, steps):
    for step in steps:
        batch = torch.randn(8, 64, generator=torch.Generator().manual_seed(step))
        model(batch.to("cuda")).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def test_an_optimizer_that_steps_copies_on_the_host_resumes_exactly(ckpt):
    for start in (0, 2, 4):
        model, optimizer = job(start)
        ckpt.prepare(model, optimizer=optimizer)
        if start:
            ckpt.load("latest", model, optimizer=optimizer)
        result = train(model, optimizer, range(start, start + 2))
        ckpt.save_async(f"step-{start + 2}", model, optimizer=optimizer, overlap=True)
    assert_bits(result, train(*job(0), range(6)))
