"""Checkpointer.steps in whole jobs, which are stopped, killed and started again."""

import json
import multiprocessing
import os
import signal
import uuid
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import tiepoint
from jobs import readme_job
from ranks import PRELOADED, command


def _rank(folder, store, rank, world_size, body, arguments):
    os.setsid()
    os.chdir(folder)
    dist.init_process_group("gloo", f"file://{folder / store}", rank=rank, world_size=world_size)
    body(*arguments)


def launch(folder, world_size, body, *arguments):
    """Returns the last rank's status. If that is killed, so are the others, as by a launcher."""
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(PRELOADED)
    folder.mkdir(exist_ok=True)
    store = uuid.uuid4().hex
    ranks = [
        processes.Process(target=_rank, args=(folder, store, rank, world_size, body, arguments))
        for rank in range(world_size)
    ]
    try:
        for rank in ranks:
            rank.start()
        ranks[-1].join(240)
        if ranks[-1].exitcode != -signal.SIGKILL:
            for rank in ranks:
                rank.join(60)
                assert rank.exitcode == ranks[-1].exitcode
    finally:
        for rank in ranks:
            rank.kill()
            rank.join()
    return ranks[-1].exitcode


def taken(path):
    lines = path.read_text().splitlines() if path.exists() else []
    path.unlink(missing_ok=True)
    return lines


def under_torchrun(folder, world_size, *words):
    launcher = ["tiepoint", "run", "torchrun", f"--nproc-per-node={world_size}", "--max-restarts=3"]
    launcher += ["--local-addr=127.0.0.1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    paths = {"PYTHONPATH": f"{os.environ['PYTHONPATH']}:{Path(__file__).parents[1]}"}
    folder.mkdir()
    options = {"cwd": folder, "env": os.environ | paths, "check": False}
    result = command(*launcher, readme_job.__file__, *words, **options)
    assert "Traceback" not in result.stderr, result.stderr
    return result.returncode


@pytest.mark.parametrize("world_size", [1, 2])
def test_the_readmes_loop_ends_with_the_weights_of_an_unbroken_run(tmp_path, world_size):
    unbroken, broken = tmp_path / "unbroken", tmp_path / "broken"

    def start(*mishap):
        return launch(broken, world_size, readme_job.train, *mishap), taken(broken / "steps")

    def numbers(first, last):
        return list(map(str, range(first, last + 1)))

    assert launch(unbroken, world_size, readme_job.train) == 0
    if world_size == 1:
        assert start("notice", 30) == (75, numbers(1, 30))
        stopped = 30
    else:
        assert under_torchrun(broken, world_size, "notice", 30) == 75
        stopped = int(taken(broken / "steps")[-1])
        assert stopped in (30, 31, 32)
    assert tiepoint.open(broken / "checkpoints").latest().name == f"step-{stopped}"
    # The save of step 100 may still be under way.
    status, made = start("kill", 101)
    assert status == -signal.SIGKILL and made[: 100 - stopped] == numbers(stopped + 1, 100)
    assert start("exception", 150) == (1, numbers(101, 149))
    for left in (numbers(150, 200), []):
        assert start() == (0, [*left, "finished"])
        for name in (f"weights-{rank}" for rank in range(world_size)):
            weights = [torch.load(folder / name) for folder in (broken, unbroken)]
            torch.testing.assert_close(*weights, rtol=0, atol=0)


def read_samples(batch_size, workers, killed_in):
    multiprocessing.set_start_method("fork", force=True)
    data = tiepoint.data.Loader(range(60), batch_size, shuffle=True, num_workers=workers)
    with tiepoint.Checkpointer("run", save_every=4, rescue=True) as ckpt:
        for step in ckpt.steps(18, extra={"data": data}):
            batch = data.next().tolist()
            dist.barrier()
            if step == killed_in:
                is_last = ckpt.rank == ckpt.world_size - 1
                os.kill(os.getpid(), signal.SIGKILL if is_last else signal.SIGSTOP)
            with open("samples", "a") as file:
                file.write(json.dumps([data.epoch, batch]) + "\n")


def test_each_sample_comes_once_in_an_epoch_whatever_ranks_batch_and_workers(folder):
    assert launch(folder, 3, read_samples, 2, 1, 4) == -signal.SIGKILL
    assert launch(folder, 1, read_samples, 4, 2, 7) == -signal.SIGKILL
    assert launch(folder, 2, read_samples, 4, 0, None) == 0
    epochs = [[], []]
    for epoch, batch in map(json.loads, taken(folder / "samples")):
        epochs[epoch] += batch
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(60))
