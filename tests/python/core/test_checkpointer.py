"""The life of a Checkpointer: asynchronous saves, failures, interruptions, the run's catalogue."""

import concurrent.futures
import datetime
import os
import signal
import sys
import threading
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import tiepoint
from checks import assert_same, numbered, on_disk
from ranks import command, on_threads

STATE = {"w": numbered(3)}
# Only the coordinator finds the gap, so an asynchronous save fails in the background.
GAP = {"w": tiepoint.Shard(torch.zeros(1), (2,), (0,))}


def names(run):
    return [info.name for info in run.list()]


def test_the_catalogue(target):
    with tiepoint.Checkpointer(target, keep_last=2) as ckpt:
        assert ckpt.latest() is None
        with pytest.raises(tiepoint.NotFoundError):
            ckpt.load()
        metrics = {"loss": torch.tensor(0.5, requires_grad=True), "bleu": np.float32(2)}
        first = ckpt.save("first", STATE, step=np.int64(9), metrics=metrics)
        assert (first.step, first.metrics, first.world_size) == (9, {"loss": 0.5, "bleu": 2.0}, 1)
        assert first.size > 12 and first.time <= datetime.datetime.now(datetime.timezone.utc)
        assert ckpt.latest() == first
        with pytest.raises(tiepoint.ExistsError, match="first"):
            ckpt.save("first", STATE)
        ckpt.pin(first)
        for name in ("b", "c", "d"):
            ckpt.save(name, STATE)
        assert ckpt.save("c", STATE, overwrite=True).sequence > first.sequence
        assert names(ckpt) == ["first", "d", "c"]
        with pytest.raises(tiepoint.UsageError, match="pinned"):
            ckpt.delete("first")
        ckpt.unpin("first")
        ckpt.delete("first")
        ckpt.delete("latest")
        assert names(ckpt) == ["d"]
    ckpt.close()
    for call in (ckpt.latest, ckpt.list, lambda: ckpt.save("e")):
        with pytest.raises(tiepoint.UsageError, match="closed"):
            call()


def test_damage_is_named_by_load_and_verify(ckpt):
    file = Path(ckpt.save("a", {"victim": numbered(9)}).path, "model.safetensors")
    data = bytearray(file.read_bytes())
    data[-1] ^= 1
    file.write_bytes(data)
    for call in (ckpt.load, ckpt.verify):
        with pytest.raises(tiepoint.CorruptionError, match="victim") as raised:
            call("a")
        assert "model.safetensors" in str(raised.value)


def test_each_asynchronous_save_holds_exactly_its_own_moment(target):
    def body(ckpt):
        weight, counter, history = numbered(500, 400), torch.tensor(0), [0]
        model, extra, futures = {"w": weight}, {"counter": counter, "history": history}, []
        for step in range(3):
            futures.append(ckpt.save_async(f"step-{step}", model, extra=extra))
            weight += 1
            counter += 1
            history.append(step + 1)
            model[f"new-{step}"] = numbered(2)
        assert all(isinstance(future, concurrent.futures.Future) for future in futures)
        assert not futures[-1].cancel()
        for step, future in enumerate(futures):
            loaded = ckpt.load(future.result())
            added = {f"new-{earlier}": numbered(2) for earlier in range(step)}
            assert_same(loaded.model, {"w": numbered(500, 400) + step} | added)
            expected = {"counter": torch.tensor(step), "history": list(range(step + 1))}
            assert_same(loaded.extra, expected)

    on_threads(target, 2, body)


@pytest.mark.parametrize("method", ["wait", "close"])
def test_a_failure_that_nobody_collected_is_raised_once(ckpt, method):
    ckpt.save("whole", STATE)
    ckpt.save_async("gap", GAP)
    assert ckpt.latest().name == "whole"
    with pytest.raises(tiepoint.LayoutError, match="asynchronous save of 'gap'"):
        getattr(ckpt, method)()
    getattr(ckpt, method)()


@pytest.mark.parametrize("method", ["save", "save_async"])
def test_the_next_save_is_tried_before_an_earlier_failure_is_raised(ckpt, method):
    ckpt.save_async("gap", GAP)
    with pytest.raises(tiepoint.LayoutError, match="'gap' failed.*'next'"):
        getattr(ckpt, method)("next", STATE)
    ckpt.wait()
    assert names(ckpt) == ["next"]


def test_a_collected_failure_is_not_raised_again(ckpt):
    assert isinstance(ckpt.save_async("gap", GAP).exception(), tiepoint.LayoutError)
    with pytest.raises(tiepoint.LayoutError):
        ckpt.save_async("gap", GAP).result()
    assert ckpt.save("next", STATE).name == "next"


def test_leaving_by_an_exception_finishes_the_pending_save_and_keeps_the_exception(folder):
    with pytest.raises(ZeroDivisionError), tiepoint.Checkpointer(folder) as ckpt:
        ckpt.save_async("a", STATE)
        raise ZeroDivisionError
    assert names(tiepoint.open(folder)) == ["a"]
    with (
        pytest.warns(tiepoint.CheckpointWarning, match="'gap' failed"),
        pytest.raises(ZeroDivisionError),
        tiepoint.Checkpointer(folder) as ckpt,
    ):
        ckpt.save_async("gap", GAP)
        raise ZeroDivisionError


def test_a_program_that_never_closes_still_commits_and_reports(folder):
    script = f"""
import numpy, tiepoint
ckpt = tiepoint.Checkpointer({str(folder)!r})
ckpt.save_async("a", {{"w": numpy.ones(5_000_000)}})
"""
    assert command(sys.executable, "-c", script).stderr == ""
    assert names(tiepoint.open(folder)) == ["a"]
    gap = script + 'ckpt.save_async("gap", {"w": tiepoint.Shard(numpy.ones(1), (2,), (0,))})'
    assert (
        "LayoutError"
        in command(sys.executable, "-c", gap.replace('"a"', '"b"'), check=False).stderr
    )


class Broken:
    def state_dict(self):
        raise ZeroDivisionError("in my state_dict")

    def load_state_dict(self, state):
        raise AssertionError


@pytest.mark.parametrize(
    ("bad", "own_error", "others_error"),
    [
        (object(), tiepoint.LayoutError, tiepoint.LayoutError),
        (Broken(), ZeroDivisionError, tiepoint.AbortedError),
    ],
    ids=["refused", "raises"],
)
def test_a_rank_that_fails_to_prepare_tells_the_others(target, bad, own_error, others_error):
    def body(ckpt):
        extra = {"bad": bad} if ckpt.rank == 1 else {}
        error, cause = (own_error, None) if ckpt.rank == 1 else (others_error, "rank 1")
        with pytest.raises(error, match=cause):
            ckpt.save("a", STATE, extra=extra)
        with pytest.raises(error, match=cause):
            ckpt.save_async("a", STATE, extra=extra).result()
        assert ckpt.save("b", STATE).name == "b"
        assert names(ckpt) == ["b"]

    # A rank that had to wait for the timeout would raise a TimeoutError instead.
    on_threads(target, 3, body)


def test_a_timeout_names_the_missing_ranks(served):
    with tiepoint.Checkpointer(served, rank=0, world_size=3) as ckpt:
        with pytest.raises(tiepoint.TimeoutError, match="1.*2") as raised:
            ckpt.save("a", STATE, timeout=0.3)
        assert isinstance(raised.value, TimeoutError)
        assert ckpt.list() == []


@pytest.mark.parametrize("call", ["save", "latest", "load"])
def test_ctrl_c_interrupts_a_wait_and_other_threads_run_meanwhile(served, call):
    with tiepoint.Checkpointer(served, rank=0, world_size=2, timeout=60) as ckpt:
        # The timer is Python code, so it fires only if the call has released the GIL.
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            ckpt.latest() if call == "latest" else getattr(ckpt, call)("a", STATE)
        assert ckpt.list() == []


def test_ctrl_c_leaves_a_pending_save_running_in_wait_and_gives_it_up_in_close(served):
    ckpt = tiepoint.Checkpointer(served, rank=0, world_size=2, timeout=60)
    future = ckpt.save_async("a", STATE)
    with pytest.raises(tiepoint.TimeoutError, match="still running"):
        ckpt.wait(timeout=0.01)
    for call, has_ended in ((ckpt.wait, False), (ckpt.close, True)):
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            call()
        assert future.done() is has_ended
    assert isinstance(future.exception(), tiepoint.AbortedError)


def test_a_save_whose_future_an_interrupt_cost_is_still_waited_for(ckpt, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("tiepoint._checkpointer.SaveFuture", mock.Mock(side_effect=KeyboardInterrupt))
        ckpt.save_async("gap", GAP)
    with pytest.raises(tiepoint.LayoutError, match="'gap'"):
        ckpt.wait()


def test_a_signal_handler_cannot_start_a_call_inside_another(served):
    with tiepoint.Checkpointer(served, rank=0, world_size=2, timeout=60) as ckpt:
        previous = signal.signal(signal.SIGUSR1, lambda *_: ckpt.save("inner", STATE))
        try:
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGUSR1)).start()
            with pytest.raises(tiepoint.UsageError, match="middle of another call"):
                ckpt.save("outer", STATE)
        finally:
            signal.signal(signal.SIGUSR1, previous)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"name": 3}, "name must be a string"),
        ({"name": "../up"}, "../up"),
        ({"name": "latest"}, "latest"),
        ({"model": "text"}, "not a str"),
        ({"step": 1.5}, "step"),
        ({"metrics": {"loss": "low"}}, "'loss'"),
        ({"metrics": {"loss": torch.ones(2)}}, "'loss'"),
        ({"extra": [1]}, "extra must be a dict"),
        ({"extra": {"tiepoint.optimizer": 1}}, "reserved"),
        ({"ties": ["w", "v"]}, "ties must be"),
        ({"parts": {"state": {}}}, "'state'"),
        ({"parts": {"a/b": STATE}}, "a/b"),
        ({"aliases": "drop"}, "aliases"),
        ({"rename": lambda name: None}, "rename"),
        ({"files": {"a": 1}}, "files['a']"),
        ({"files": {"../a": b""}}, "../a"),
        ({"files": {"model.safetensors": b""}}, "model.safetensors"),
        ({"may_differ": 3}, "may_differ"),
        ({"timeout": 0}, "timeout"),
    ],
)
def test_a_bad_argument_to_save_is_named(ckpt, options, cause):
    with pytest.raises(tiepoint.Error) as raised:
        ckpt.save(**({"name": "a", "model": STATE} | options))
    assert cause in str(raised.value)
    assert_same(on_disk(ckpt.save("b", STATE)), STATE)
    assert names(ckpt) == ["b"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"target": ""}, "target"),
        ({"target": "ftp://host/run"}, "ftp"),
        ({"rank": 2, "world_size": 2}, "rank"),
        ({"rank": 1}, "world_size="),
        ({"world_size": 2}, "rank="),
        ({"keep_last": 0}, "keep_last"),
        ({"timeout": None}, "timeout"),
        ({"transport": "shm"}, "transport"),
    ],
)
def test_a_bad_argument_to_the_constructor_is_named(folder, options, cause):
    with pytest.raises(tiepoint.UsageError, match=cause):
        tiepoint.Checkpointer(**({"target": folder} | options))


def test_every_byte_can_go_through_grpc(target):
    def body(ckpt):
        ckpt.save("a", {"w": tiepoint.Shard(numbered(4)[ckpt.rank :][:1], (4,), (ckpt.rank,))})
        assert_same(ckpt.load().model, {"w": numbered(4)})

    on_threads(target, 4, body, transport="grpc")


def test_retention_keeps_the_last_the_best_and_the_milestones(target):
    rules = {"keep_last": 1, "keep_best": 1, "best_metric": "score", "keep_every": 3}
    with tiepoint.Checkpointer(target, best_mode="max", **rules) as ckpt:
        for step, score in enumerate([1, 9, 2, 3, 4], 1):
            ckpt.save(str(step), {}, step=step, metrics={"score": score})
        assert [info.step for info in ckpt.list()] == [2, 3, 5]
    for unfit in ({"keep_best": 1}, {**rules, "best_mode": "highest"}, {"keep_every": 0}):
        with pytest.raises(tiepoint.UsageError, match="best_m|keep_every"):
            tiepoint.Checkpointer(target, **unfit)
