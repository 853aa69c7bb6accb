"""All ranks save the same step when any of them is told to stop."""

import datetime
import multiprocessing
import os
import random
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist
import transformers

import tiepoint
import training
from ranks import in_processes, on_threads
from trainers import trainer


def until_stopped(target, delays):
    """Each rank gets a SIGTERM after its delay, or none."""
    saved = []
    with tiepoint.Checkpointer(target, stop_on=[signal.SIGTERM]) as ckpt:
        dist.barrier()
        timer = threading.Timer(delays[ckpt.rank] or 0, os.kill, [os.getpid(), signal.SIGTERM])
        if delays[ckpt.rank] is not None:
            timer.start()
        for step in range(1, 10**9):
            dist.all_reduce(torch.ones(1))
            if ckpt.should_save(step):
                saved.append(ckpt.save(name_for(delays), {"w": torch.ones(1)}, step=step).step)
            if ckpt.should_stop():
                break
        if delays[ckpt.rank] is not None:
            timer.join()
        dist.barrier()
    return saved, step


def name_for(delays):
    return "-".join(map(str, delays))


def each_way(target):
    ways = [(0.1, None, None), (None, None, 0.1), (0.7, 0.1, 2.1), (0.1, 0.1, 0.1)]
    return [until_stopped(target, delays) for delays in ways]


def test_a_signal_to_any_ranks_stops_all_while_their_collectives_run(target):
    first, *others = in_processes(3, each_way, str(target))
    assert others == [first] * 2
    assert all(saved == [last] for saved, last in first)


@pytest.mark.parametrize("seed", range(3))
def test_ranks_that_run_at_their_own_speeds_agree(target, seed):
    def body(ckpt):
        chance, chosen = random.Random(seed * 10 + ckpt.rank), []
        for step in range(1, 10**9):
            time.sleep(chance.random() * 0.002 * ckpt.rank + 0.0002)
            if (ckpt.rank, step) == (seed, 100):
                threading.Thread(target=ckpt.request_stop).start()
            if ckpt.should_save(step):
                chosen.append(step)
            if ckpt.should_stop():
                ckpt.save("last", {})
                return chosen

    results = on_threads(target, 3, body, save_every=datetime.timedelta(milliseconds=30))
    assert results[0] == results[1] == results[2] and results[0][-1] >= 100


def test_a_number_of_steps_needs_no_coordinator(folder):
    def body(ckpt):
        return [step for step in range(1, 8) if ckpt.should_save(step)], ckpt.should_stop()

    assert on_threads(folder, 2, body, save_every=3) == [([3, 6], False)] * 2


def test_the_time_counts_from_the_last_save(folder):
    with tiepoint.Checkpointer(folder, save_every=datetime.timedelta(seconds=2)) as ckpt:
        time.sleep(2)
        ckpt.save("a", {})
        assert not ckpt.should_save(1)
        time.sleep(2)
        assert [ckpt.should_save(2), ckpt.should_save(3), ckpt.should_stop()] == [
            True,
            False,
            False,
        ]


def test_a_rank_that_has_closed_ends_the_hold(served):
    def body(ckpt):
        if ckpt.rank == 0:
            ckpt.request_stop()
            return ckpt.should_save(1)

    with pytest.warns(tiepoint.CheckpointWarning, match="asked to stop"):
        assert on_threads(served, 2, body) == [False, None]


def test_handlers_are_installed_only_on_request_and_return(folder):
    caught = []
    earlier = signal.signal(signal.SIGUSR1, lambda *_: caught.append(1))
    try:
        with tiepoint.Checkpointer(folder) as ckpt:
            signal.raise_signal(signal.SIGUSR1)
            assert caught == [1] and not ckpt.should_save(1)
        with tiepoint.Checkpointer(folder, stop_on=signal.SIGUSR1) as ckpt:
            signal.raise_signal(signal.SIGUSR1)
            assert caught == [1] and not ckpt.should_stop()
            assert ckpt.should_save(1) and ckpt.should_stop() and not ckpt.should_save(2)
            ckpt.save("last", {})
        signal.raise_signal(signal.SIGUSR1)
        assert caught == [1, 1] and ckpt.should_stop()
    finally:
        signal.signal(signal.SIGUSR1, earlier)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_worker_can_still_be_terminated(folder):
    with tiepoint.Checkpointer(folder, stop_on=[signal.SIGTERM]) as ckpt:
        worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=[30])
        worker.start()
        worker.terminate()
        worker.join()
        assert worker.exitcode == -signal.SIGTERM and not ckpt.should_save(1)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"stop_on": [signal.SIGKILL]}, "cannot stop on the signal 9"),
        ({"stop_on": "SIGTERM"}, "a signal in stop_on"),
        ({"save_every": 1.5}, "timedelta"),
        ({"save_every": datetime.timedelta(0)}, "positive"),
    ],
)
def test_unfit_options_are_refused(folder, options, cause):
    with pytest.raises(tiepoint.UsageError, match=cause):
        tiepoint.Checkpointer(folder, **options)


def with_jit(folder, steps, asynchronous):
    class Signal(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == steps[args.process_index]:
                os.kill(os.getpid(), signal.SIGTERM)

    training.as_launched()
    given = {"callbacks": [Signal()], "checkpointer": {"asynchronous": asynchronous}}
    one = trainer(folder, given=given, enable_jit_checkpoint=True, max_steps=50, save_strategy="no")
    one.train()
    return one.state.global_step


@pytest.mark.parametrize(("steps", "asynchronous"), [((2, None), False), ((3, 2), True)])
def test_the_trainers_jit_checkpoint_agrees_on_the_step(folder, steps, asynchronous):
    first, second = in_processes(2, with_jit, folder, steps, asynchronous)
    assert first == second and 3 <= first <= 5
    assert [path.name for path in folder.glob("[!.]*")] == [f"checkpoint-{first}"]
    assert not list(folder.rglob("*incomplete*"))
    tiepoint.open(folder).verify()
