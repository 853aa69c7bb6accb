"""The next job tells keepers that are gone from slow ones, long before its timeout."""

import concurrent.futures
import time

import pytest

import tiepoint
from ending import run, sidecar


def test_a_rescue_whose_keepers_fall_silent_is_fenced(folder, monkeypatch):
    """A stopped keeper holds its lease, as a dead one on another host seems to."""
    with sidecar(monkeypatch) as keeper:
        stop = f"os.kill({keeper.pid}, signal.SIGSTOP)"
        run(folder, f"ckpt.save(**at(1)); ckpt.snapshot(**at(2)); {stop}; die()")
        with (
            tiepoint.Checkpointer(folder, timeout=200) as ckpt,
            pytest.warns(tiepoint.CheckpointWarning, match="a keeper has ended with it"),
        ):
            assert ckpt.latest().step == 1


def test_a_rescue_that_is_only_slow_is_waited_for(unwritten):
    run(unwritten.target, "ckpt.snapshot(**at(2)); die()")
    with (
        tiepoint.Checkpointer(unwritten.target) as ckpt,
        concurrent.futures.ThreadPoolExecutor() as pool,
    ):
        latest = pool.submit(ckpt.latest)
        time.sleep(110)
        assert not latest.done()
        with unwritten.writing():
            assert latest.result().step == 2
