"""One trainer at a time holds a run's line."""

import os
import signal
import time

import pytest

import tiepoint
from ending import daemon_at, resumed, running
from programs import refused
from runs import names, save, state

TRAINS_ON = """
    ckpt.save(**at(1)); print(flush=True)
    while True: ckpt.snapshot(**at(2)); time.sleep(0.02)"""
HANGS = """
    ckpt.save(**at(1)); ckpt.snapshot(**at(2)); print(flush=True); input()
    ckpt.save(**at(3))"""


def test_a_second_trainer_is_refused_and_told_who_holds_the_run(target):
    with running(target, TRAINS_ON) as first:
        holder = f"being trained by .*process {first.pid} "
        with (
            tiepoint.Checkpointer(target, save_every=1, timeout=6) as second,
            pytest.warns(tiepoint.CheckpointWarning, match=holder + ".*waiting"),
            pytest.raises(tiepoint.TimeoutError, match=holder + ".*a run of its own"),
        ):
            second.latest()
        assert "stop that job first" in refused("rollback", f"{target}/step-1")
        # Other jobs hold nothing, and are not held up.
        save(target, "evaluated")
        assert names(target) == ["step-1", "evaluated"]
        assert first.poll() is None


def test_the_next_trainer_takes_over_as_soon_as_the_holder_has_ended(target):
    with running(target, TRAINS_ON.replace("print", "ckpt.snapshot(**at(2)); print")):
        pass
    with tiepoint.Checkpointer(target, save_every=1) as ckpt:
        assert ckpt.latest().name == "step-2"


@pytest.mark.filterwarnings("ignore:.*waiting up to")
@pytest.mark.parametrize("commits", [False, True])
def test_a_holder_that_makes_no_step_is_fenced_and_only_a_commit_voids_its_snapshot(
    target, commits
):
    with running(target, HANGS) as first:
        with tiepoint.Checkpointer(target, save_every=1, timeout=2) as second:
            with pytest.warns(tiepoint.CheckpointWarning, match="stopped making steps"):
                assert second.latest().name == "step-1"
            if commits:
                second.save("step-7", state(7, 999), step=7)
        assert "has been taken over by" in first.communicate("\n", 60)[1]
    assert resumed(target) == ["step-1", "step-7" if commits else "step-2*"]


@pytest.mark.filterwarnings("ignore:.*waiting up to", "ignore:.*stopped making steps")
def test_the_rescue_of_a_holder_that_was_taken_over_does_not_roll_its_successor_back(folder):
    with tiepoint.Checkpointer(folder) as ckpt:
        for step in (10, 20):
            ckpt.save(f"step-{step}", state(step, 999), step=step)
    resumes_early = """
        ckpt.begin_training(resumes_from=ckpt.list()[0])
        ckpt.snapshot(**at(11)); print(flush=True); input()"""
    with (
        running(folder, resumes_early) as first,
        tiepoint.Checkpointer(folder, save_every=1, timeout=2) as second,
    ):
        assert second.latest().name == "step-20"
        assert "a later trainer has gone on" in first.communicate("\n", 60)[1]
        assert second.latest().name == "step-20"


def test_a_holder_that_has_been_silent_for_half_a_minute_is_taken_over(folder):
    with running(folder, HANGS) as first:
        first.send_signal(signal.SIGSTOP)
        os.waitpid(first.pid, os.WUNTRACED)
        for sign in (folder / ".tiepoint/trainer").iterdir():
            os.utime(sign, (time.time() - 31,) * 2)
        with tiepoint.Checkpointer(folder, save_every=1) as second:
            with pytest.warns(tiepoint.CheckpointWarning, match="fallen silent"):
                second.save("step-7", state(7, 999), step=7)
            first.send_signal(signal.SIGCONT)
            assert "has been taken over by" in first.communicate("\n", 60)[1]
    assert resumed(folder) == ["step-1", "step-7"]


def test_a_trainer_holds_the_line_across_a_restart_of_its_daemon(tmp_path):
    with daemon_at(tmp_path) as address:
        ckpt = tiepoint.Checkpointer(f"grpc://{address}/run", save_every=1)
        ckpt.save("a", state(1))
    with daemon_at(tmp_path, address), ckpt:
        ckpt.save("b", state(2))
        assert "stop that job first" in refused("rollback", tmp_path / "run/a")


def test_training_can_begin_and_end_within_a_job(ckpt, folder):
    first = ckpt.save("a", state(1))
    ckpt.save("b", state(2))
    ckpt.begin_training(resumes_from=first)
    assert ckpt.latest().name == "b"
    with pytest.warns(tiepoint.CheckpointWarning, match="rolled back to .*/a"):
        ckpt.save_async("b", state(3))
        ckpt.wait()
    ckpt.save("c", state(4))
    assert [info.name for info in ckpt.list() if not info.abandoned] == ["a", "b", "c"]
    ckpt.end_training()
    tiepoint.open(folder).rollback("a")
