"""Checkpointer.steps goes on with the very weights and random numbers of an unbroken run."""

import logging
import subprocess
import sys

import pytest
import torch
from on_gpu import assert_bits, stand_in
from torch import nn

import tiepoint

LAST = 8
pytestmark = pytest.mark.filterwarnings("ignore:.*fork", "ignore:This DataLoader")


def noise(generator):
    drawn = torch.randn(4, 32, device="cuda", generator=generator)
    if stand_in:
        # Its kernels draw from the CPU's generator, so the device's would not count.
        generator.set_offset(generator.get_offset() + 4)
        drawn += generator.get_offset() / 100 + generator.initial_seed() % 7
    return drawn


class Training:
    """Only a resume can make two with different seeds end alike."""

    def __init__(self, seed, ballast=0):
        torch.manual_seed(seed)
        self.model = nn.Sequential(nn.Linear(32, 64), nn.Dropout(), nn.Linear(64, 1)).to("cuda")
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.01)
        rows = torch.linspace(-1, 1, 12 * 32).view(12, 32)
        self.extra = {
            "scheduler": torch.optim.lr_scheduler.StepLR(self.optimizer, 3),
            "data": tiepoint.data.Loader(rows, 4, shuffle=True, num_workers=1, pin_memory=True),
            "generator": torch.Generator("cuda").manual_seed(seed + 100),
            "ballast": torch.zeros(ballast, device="cuda"),
        }

    def steps(self, ckpt, **options):
        return ckpt.steps(LAST, self.model, optimizer=self.optimizer, extra=self.extra, **options)

    def step(self):
        batch = self.extra["data"].next().to("cuda", non_blocking=True)
        batch = batch + noise(torch.cuda.default_generators[0]) + noise(self.extra["generator"])
        self.model(batch).square().mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.extra["scheduler"].step()
        self.extra["ballast"] += 1

    def finish(self, ckpt, **options):
        made = []
        for step in self.steps(ckpt, **options):
            self.step()
            made.append(step)
        return made


@pytest.fixture(scope="module")
def unbroken():
    training = Training(0)
    for _ in range(LAST):
        training.step()
    return training.model.state_dict()


@pytest.mark.parametrize("overlap", [False, True])
def test_the_loop_is_exact_through_a_notice_and_an_exception(folder, unbroken, overlap):
    def job():
        return tiepoint.Checkpointer(folder, save_every=3, rescue=True, timeout=120)

    training = Training(0)
    with pytest.raises(tiepoint.Stopped) as stopped, job() as ckpt:
        for step in training.steps(ckpt, overlap=overlap):
            training.step()
            if step == 2:
                ckpt.request_stop()
    assert stopped.value.step == 2

    training = Training(1)
    with pytest.raises(KeyError), job() as ckpt:
        for step in training.steps(ckpt, overlap=overlap):
            training.step()
            if step == 6:
                raise KeyError

    for seed, left in [(2, [6, 7, 8]), (3, [])]:
        training = Training(seed)
        with job() as ckpt:
            assert training.finish(ckpt, overlap=overlap) == left
        assert_bits(training.model.state_dict(), unbroken)


# Enough that its rescue is still being written when the next job asks.
BALLAST = 48 << 20


def wait_to_be_killed(folder):
    training = Training(0, BALLAST)
    with tiepoint.Checkpointer(folder, rescue=True) as ckpt:
        for step in training.steps(ckpt):
            training.step()
            if step == 5:
                print("in step 5", flush=True)
                sys.stdin.read()


@pytest.mark.filterwarnings("ignore:.*waiting:tiepoint.CheckpointWarning")
def test_a_resume_from_memory_is_exact(folder, unbroken, caplog):
    caplog.set_level(logging.INFO, "tiepoint")
    # The load races with the commit, and either outcome must be exact.
    for attempt in range(5):
        run, training = folder / str(attempt), Training(1, BALLAST)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([sys.executable, __file__, run], **pipes) as first:
            assert first.stdout.readline() == b"in step 5\n"
            with tiepoint.Checkpointer(run, rescue=True, timeout=120) as ckpt:
                first.kill()
                assert training.finish(ckpt) == [5, 6, 7, 8]
        assert_bits(training.model.state_dict(), unbroken)
        assert {float(end) for end in training.extra["ballast"].aminmax()} == {LAST}
        if "loaded 'step-4' from memory" in caplog.text:
            return
    pytest.fail("every load has waited for the commit")


if __name__ == "__main__":
    wait_to_be_killed(sys.argv[1])
