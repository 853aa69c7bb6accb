"""A job comes back without one of its hosts. Here a host is a keeper with its ranks."""

import contextlib
import os
import re
import uuid
import warnings

import numpy as np
import pytest
import torch

import parallel
import tiepoint
from checks import assert_same
from ending import never_close, sidecar
from models import train
from ranks import in_processes
from remote import job_of, stopped, wait_until


@pytest.fixture
def keepers(monkeypatch):
    """Gives that many."""
    with contextlib.ExitStack() as exits:
        yield lambda count: [exits.enter_context(sidecar(monkeypatch)) for _ in range(count)]


def await_first_protection(target):
    """Two keepers then stand by. Starting to can take longer than a snapshot waits."""
    wait_until(lambda: len(list(target.glob(".tiepoint/rescues/*.keepers-*"))) == 2)


def _take(target, layout, addresses, victim):
    rank = torch.distributed.get_rank()
    os.environ["TIEPOINT_KEEPER"] = addresses[rank]
    model, optimizer, data = parallel.build(layout, 0)
    never_close(ckpt := tiepoint.Checkpointer(target, rescue=True))
    states = {}
    for step in (1, 2, 3):
        train(model, optimizer, [step], data)
        extra = {"own": tiepoint.PerRank([step, rank])}
        ckpt.snapshot(f"step-{step}", model, optimizer=optimizer, extra=extra, step=step)
        states[step] = parallel.gathered(model, optimizer)
        await_first_protection(target)
    torch.distributed.barrier()
    if rank == 0:
        os.kill(victim, 9)
    return states


def _resume(target, layout):
    model, optimizer, _ = parallel.build(layout, 1)
    with tiepoint.Checkpointer(target) as ckpt:
        own = tiepoint.PerRank(None)
        step = ckpt.load("latest", model, optimizer=optimizer, extra={"own": own}).info.step
        assert own.value == [step, ckpt.rank]
    return step, parallel.gathered(model, optimizer)


@pytest.mark.parametrize(
    ("layout", "hosts", "lost"), [("ddp", [0, 1], 0), ("hsdp", [0, 0, 1, 1], 1)]
)
def test_replicas_on_other_hosts_are_enough(folder, keepers, layout, hosts, lost):
    both = keepers(2)
    addresses = [both[host].args[-1] for host in hosts]
    states = in_processes(len(hosts), _take, folder, layout, addresses, both[lost].pid)[0]
    for step, state in in_processes(len(hosts), _resume, folder, layout):
        assert step in (2, 3)
        assert_same(state, states[step])


def take(job, step):
    """Whether all ranks have taken that snapshot."""
    line = f"ckpt.snapshot('step-{step}', columns({step})[1], step={step})"
    return all(value for value, _ in job.outcomes(line))


@contextlib.contextmanager
def job_on(hosts, target, **options):
    with job_of(len(hosts), rows=500) as job:
        job.use_keepers(hosts)
        yield job.join(target, rescue="hosts", job_id=uuid.uuid4().hex, **options)


def until_taken(job, step):
    wait_until(lambda: take(job, step))


def resumed_step(target):
    with tiepoint.Checkpointer(target, timeout=60) as ckpt:
        loaded = ckpt.load("latest")
    assert_same(
        np.asarray(loaded.model["w"]), np.arange(600_000).reshape(500, -1) + loaded.info.step
    )
    return loaded.info.step


def test_a_slow_host_costs_snapshots_and_never_the_last_one_with_parity(folder, keepers):
    hosts = keepers(3)
    with job_on(hosts, folder) as job:
        until_taken(job, 1)
        until_taken(job, 2)
        with stopped(hosts[2]):
            # The first may find that the last has got its parity in time.
            newest = 3 if take(job, 3) else 2
            for step in range(4, 10):
                assert job(f"ckpt.snapshot('skipped', {{}}, step={step})") is False
            hosts[2].kill()
    assert resumed_step(folder) in (newest - 1, newest)


def test_two_lost_hosts_leave_the_last_commit(folder, keepers):
    hosts = keepers(4)
    with job_on(hosts, folder) as job:
        job("save('step-1', 1)")
        until_taken(job, 2)
        until_taken(job, 3)
        for host in hosts[2:]:
            host.kill()
    with pytest.warns(tiepoint.CheckpointWarning, match="no snapshot of it.*cannot rebuild"):
        assert resumed_step(folder) == 1


def test_too_few_hosts_or_too_little_memory_is_refused_at_prepare(folder, keepers):
    with tiepoint.Checkpointer(folder, rescue="hosts") as ckpt:
        for call in (ckpt.prepare, lambda model: ckpt.snapshot("a", model)):
            with pytest.raises(
                tiepoint.Error, match="at least 2 hosts, and this job of 1 rank has 1"
            ):
                call({"w": np.ones(2)})
    with job_on(keepers(3), folder) as job:
        refusal = job.refused("ckpt.prepare({'w': np.broadcast_to(np.float32(0), 2**42)})")
    assert re.search(r"two snapshots of 17.6 TB.*17.6 TB.*parity.*has only", refusal), refusal


def _take_drifted(target, addresses, victim, rescue):
    rank = torch.distributed.get_rank()
    os.environ["TIEPOINT_KEEPER"] = addresses[rank]
    model = _drifted(rank, rescue)
    never_close(ckpt := tiepoint.Checkpointer(target, rescue=rescue))
    for _ in range(2):
        taken = torch.zeros(1)
        while taken < 2:
            taken = torch.tensor([float(ckpt.snapshot("a", model))])
            torch.distributed.all_reduce(taken)
        await_first_protection(target)
    if rank == 0:
        os.kill(victim, 9)


def _drifted(value, rescue):
    model = torch.nn.Linear(2, 2)
    model.register_buffer("queue", torch.zeros(1_000_000))
    wrapped = torch.nn.parallel.DistributedDataParallel(model, broadcast_buffers=False)
    model.queue.fill_(value)
    model.bias.data.fill_(value if rescue == "hosts" else 0)
    return wrapped


def _load_drifted(target, rescue):
    model = _drifted(9, rescue)
    with warnings.catch_warnings(action="ignore"), tiepoint.Checkpointer(target) as ckpt:
        ckpt.load("latest", model)
    return model.module.queue.mean().item(), model.module.bias.mean().item()


@pytest.mark.parametrize("rescue", [True, "hosts"])
def test_a_lost_rank_gets_its_own_buffers_back_and_with_parity_its_parameters(
    folder, keepers, rescue
):
    hosts = keepers(2)
    in_processes(2, _take_drifted, folder, [one.args[-1] for one in hosts], hosts[1].pid, rescue)
    assert in_processes(2, _load_drifted, folder, rescue) == [(0, 0), (1, rescue == "hosts")]
