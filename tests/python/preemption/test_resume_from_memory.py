"""The next job loads a snapshot from the keepers, while its rescue cannot yet commit."""

import contextlib
import os
import random
import signal
import stat
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

import parallel
import tiepoint
from checks import assert_same, weights
from ending import never_close, run, running, sidecar
from models import tiny, train
from ranks import in_processes
from remote import job_of, wait_until


def test_any_boxes_are_read_from_any_shards(unwritten):
    with job_of(4, rows=300) as job:
        job.join(unwritten.target, rescue=True, job_id="first")
        job("save('step-7', 7, 'snapshot')")
    whole, chance = np.arange(300 * 1200).reshape(300, 1200) + 7, random.Random(0)

    with contextlib.ExitStack() as jobs:
        for transport in ("auto", "grpc"):
            ckpt = jobs.enter_context(tiepoint.Checkpointer(unwritten.target, transport=transport))
            for _ in range(20):
                box = [slice(*sorted(chance.sample(range(size + 1), 2))) for size in whole.shape]
                own = np.zeros_like(whole[tuple(box)], order=chance.choice("CF"))
                piece = tiepoint.Shard(own, whole.shape, [one.start for one in box])
                assert "in_memory=True" in repr(ckpt.load("latest", {"w": piece}).info)
                assert_same(own, whole[tuple(box)])
        with unwritten.writing():
            # A job that has read from memory closes only once that is committed.
            jobs.close()
    assert tiepoint.open(unwritten.target).latest().step == 7


def _take(target, layout):
    model, optimizer, data = parallel.build(layout, 0)
    never_close(ckpt := tiepoint.Checkpointer(target, rescue=True))
    for step in (1, 2):
        train(model, optimizer, [step], data)
        ckpt.snapshot(f"step-{step}", model, optimizer=optimizer, step=step)
    return parallel.gathered(model, optimizer)


def _resume(target, layout):
    model, optimizer, _ = parallel.build(layout, 1)
    never_close(ckpt := tiepoint.Checkpointer(target))
    info = ckpt.load("latest", model, optimizer=optimizer).info
    assert (info.step, info.in_memory) == (2, True)
    return parallel.gathered(model, optimizer)


@pytest.mark.parametrize(("first", "second"), [("fsdp2_tp", "fsdp2"), ("fsdp1", "ddp")])
def test_a_model_and_its_optimizer_resume_on_another_layout(unwritten, first, second):
    expected = in_processes(4 if first == "fsdp2_tp" else 2, _take, unwritten.target, first)[0]
    for found in in_processes(3, _resume, unwritten.target, second):
        assert_same(found, expected)
    with unwritten.writing(), tiepoint.Checkpointer(unwritten.target) as ckpt:
        assert ckpt.latest().step == 2


def _take_experts(target):
    model, rank = tiny("mixtral"), torch.distributed.get_rank()
    model.register_buffer("drifted", torch.full((3,), float(rank)))
    never_close(ckpt := tiepoint.Checkpointer(target, rescue=True))
    extra = {"own": tiepoint.PerRank(np.full(20_000, rank)), "table": np.arange(50_000), "n": 5}
    wrapped = torch.nn.parallel.DistributedDataParallel(model, broadcast_buffers=False)
    model.drifted.fill_(rank)
    ckpt.snapshot("a", wrapped, extra=extra, metrics={"loss": 2}, files={"notes.txt": "text"})


def _load_experts(target, is_early):
    model = tiny("mixtral", seed=1)
    model.register_buffer("drifted", torch.zeros(3))
    never_close(ckpt := tiepoint.Checkpointer(target))
    extra = {"own": tiepoint.PerRank(None), "table": None, "n": None}
    loaded = ckpt.load(ckpt.latest(in_memory=is_early), model, extra=extra)
    assert loaded.info.in_memory == is_early
    assert model.drifted.tolist() == [ckpt.rank] * 3
    later = ("id", "sequence", "time", "size", "in_memory")
    info = {key: value for key, value in vars(loaded.info).items() if key not in later}
    values = extra["own"].value, loaded.extra["table"], loaded.extra["n"]
    return info, weights(model), values, ckpt.read_file(loaded.info, "notes.txt")


def test_it_is_the_checkpoint_that_is_then_committed(unwritten):
    in_processes(2, _take_experts, unwritten.target)
    early = in_processes(2, _load_experts, unwritten.target, True)
    with unwritten.writing():
        assert_same(early, in_processes(2, _load_experts, unwritten.target, False))


def snapshot_bytes():
    """Of this process's buffers."""
    sizes = {}
    for link in Path("/proc/self/fd").iterdir():
        if "tiepoint-snapshot" in os.path.realpath(link):
            sizes[link.stat().st_ino] = link.stat().st_blocks * 512
    return sum(sizes.values())


def test_the_next_job_trains_on_with_one_buffer_and_commits_after_the_rescue(unwritten):
    run(unwritten.target, "ckpt.snapshot(**at(1)); die()")
    state = {"w": np.zeros(999), "large": np.zeros(2_000_000)}
    with tiepoint.Checkpointer(unwritten.target, rescue=True) as ckpt:
        assert ckpt.load("latest", state, strict=False).info.in_memory
        for step in (2, 3, 4):
            assert ckpt.snapshot(f"step-{step}", state, step=step)
        assert 16e6 < snapshot_bytes() < 24e6
        with unwritten.writing():
            ckpt.save("step-5", state, step=5)
            assert [(one.step, one.rescued) for one in ckpt.list()] == [(1, True), (5, False)]


def test_a_job_that_dies_before_the_rescue_ends_is_rescued_after_it(unwritten):
    run(unwritten.target, "ckpt.snapshot(**at(1)); die()")
    body = "assert ckpt.load('latest', {'w': w}).info.in_memory; ckpt.snapshot(**at(2)); die()"
    assert run(unwritten.target, body).returncode == -signal.SIGKILL
    with unwritten.writing(), tiepoint.Checkpointer(unwritten.target) as ckpt:
        assert ckpt.load("latest").model["w"][0] == 2
        assert ckpt.latest().step == 2


def test_a_save_is_due_at_once_if_the_rescue_fails(unwritten, monkeypatch):
    with sidecar(monkeypatch) as keeper:
        run(unwritten.target, "ckpt.snapshot(**at(1)); die()")
        with job_of(1) as job:
            job.join(unwritten.target, save_every=1000)
            assert job("ckpt.load('latest').info.in_memory")
            assert not job("ckpt.should_save(2)")
            keeper.kill()
            wait_until(lambda: job("ckpt.should_save(3)"))
            with unwritten.writing():
                job("save('step-3', 3)")
            assert not job("ckpt.should_save(4)")
            assert "no snapshot of it" in job.take_warnings()[0]


@pytest.mark.parametrize("value", ["np.nan", "np.inf"])
def test_a_diverged_snapshot_is_not_offered(unwritten, value):
    body = (
        "import torch; model = torch.nn.Linear(1, 1); ckpt.save('sound', model); print(flush=True)"
    )
    body += f"; input(); model.bias.data.fill_({value}); ckpt.snapshot('diverged', model); die()"
    with contextlib.ExitStack() as exits:
        with unwritten.writing():
            job = exits.enter_context(running(unwritten.target, body))
        job.communicate("\n")
    with (
        pytest.warns(tiepoint.CheckpointWarning, match="did not finish within 1s"),
        tiepoint.Checkpointer(unwritten.target) as ckpt,
    ):
        assert ckpt.latest(in_memory=True, timeout=1).name == "sound"


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_all_ranks_fall_back_if_one_keeper_fails_in_a_load(unwritten, monkeypatch, number):
    """Each rank has a keeper, and too much for the other to hold. Rank 0 still gets its half."""
    with sidecar(monkeypatch) as first, sidecar(monkeypatch) as second:
        with job_of(2, rows=7200) as job:
            job.use_keepers([first, second])
            job.join(unwritten.target, rescue=True, job_id="first")
            with unwritten.writing():
                job("save('step-1', 1)")
            job("save('step-2', 2, 'snapshot')")
        with job_of(2, rows=7200) as job:
            assert (
                job.join(unwritten.target, job_id="next")("ckpt.latest(in_memory=True).step") == 2
            )
            second.send_signal(number)
            assert job("load(timeout=6)") == 1
            assert "no snapshot of it" in job.take_warnings()[0]


def test_memory_that_changes_after_it_was_offered_is_not_loaded(unwritten):
    body = """
        ckpt.snapshot(**at(1))
        if os.fork(): die()
        print(flush=True); input()
        for fd in os.listdir("/proc/self/fd"):
            path = f"/proc/self/fd/{fd}"
            if "tiepoint-snapshot" in os.path.realpath(path) and os.stat(path).st_size > 7000:
                os.pwrite(int(fd), b"x", 7000)
        os._exit(0)"""
    with (
        pytest.warns(match="no snapshot"),
        running(unwritten.target, body) as job,
        tiepoint.Checkpointer(unwritten.target) as ckpt,
    ):
        info = ckpt.latest(in_memory=True)
        job.communicate("\n")
        with pytest.raises(tiepoint.CorruptionError, match="fails its checksum"):
            ckpt.load(info, {"w": np.zeros(999)}, timeout=1)


def test_only_the_runs_owner_can_read_where_the_keepers_are(unwritten):
    run(unwritten.target, "ckpt.snapshot(**at(1)); die()")
    with tiepoint.Checkpointer(unwritten.target) as ckpt:
        assert (info := ckpt.latest(in_memory=True)).in_memory
    (offer,) = unwritten.root.glob("run/.tiepoint/rescues/*offer*")
    assert stat.S_IMODE(offer.stat().st_mode) == 0o600
    with unwritten.writing(), tiepoint.Checkpointer(unwritten.target) as ckpt:
        assert not ckpt.latest().in_memory
        assert ckpt.load(info).info.rescued
    assert not offer.exists()


def test_a_later_job_that_diverges_does_not_void_the_snapshot_that_it_came_from(
    unwritten, monkeypatch
):
    start = "import torch; model = torch.nn.Linear(1, 1)\n"
    with sidecar(monkeypatch) as first:
        run(unwritten.target, start + "ckpt.snapshot('sound', model); die()")
        monkeypatch.delenv("TIEPOINT_KEEPER")
        body = f"""ckpt.load('latest', model); os.kill({first.pid}, signal.SIGSTOP)
model.bias.data.fill_(np.nan); ckpt.snapshot('diverged', model); die()"""
        run(unwritten.target, start + body)
        with unwritten.writing():
            wait_until((unwritten.root / "run/diverged").exists)
            first.send_signal(signal.SIGCONT)
            with (
                warnings.catch_warnings(action="ignore"),
                tiepoint.Checkpointer(unwritten.target) as ckpt,
            ):
                assert ckpt.latest().name == "sound"
