"""Checkpointer.steps within one process. test_steps_in_jobs.py has the kills."""

import random
import re
import signal
from pathlib import Path

import numpy as np
import pytest
import torch

import tiepoint
from ending import run
from models import tokenizer
from ranks import in_processes, on_threads

NOTICES = (signal.SIGTERM, signal.SIGUSR1)


def counted(ckpt, last, during=lambda step: None, **arguments):
    """Trains a weight that counts its steps, and returns those that were yielded."""
    model, made = {"w": np.zeros(1)}, []
    for step in ckpt.steps(last, model, **arguments):
        model["w"] += 1
        assert model["w"][0] == step
        made.append(step)
        during(step)
    return made


def job(folder, last, during=lambda step: None, arguments=(), **options):
    with tiepoint.Checkpointer(folder, timeout=60, **options) as ckpt:
        return counted(ckpt, last, during, **dict(arguments))


def names(folder):
    return [info.name + "*" * info.rescued for info in tiepoint.open(folder).list()]


def draws():
    return random.random(), np.random.rand(), torch.rand(()).item()


def seed_all(seed):
    for one in (random.seed, np.random.seed, torch.manual_seed):
        one(seed)


def caught():
    """The notices that have a handler, as the kernel sees it."""
    mask = int(re.search(r"SigCgt:\s*(\w+)", Path("/proc/self/status").read_text())[1], 16)
    return {number for number in NOTICES if mask >> (number - 1) & 1}


@pytest.fixture(autouse=True)
def _no_handlers():
    earlier = {number: signal.signal(number, signal.SIG_DFL) for number in NOTICES}
    yield
    for number, handler in earlier.items():
        signal.signal(number, handler)


@pytest.mark.parametrize("rescue", [False, True])
@pytest.mark.parametrize(("every", "saved"), [(None, [5]), (2, [2, 4, 5]), (5, [5])])
def test_it_saves_what_is_due_and_the_last_step(folder, rescue, every, saved):
    with tiepoint.Checkpointer(folder, save_every=every, rescue=rescue) as ckpt:
        assert counted(ckpt, 5) == [1, 2, 3, 4, 5]
        assert names(folder) == [f"step-{step}" for step in saved]
    assert [job(folder, last, rescue=rescue) for last in (5, 3, 6)] == [[], [], [6]]
    assert names(folder) == [f"step-{step}" for step in (*saved, 6)]


def test_a_run_of_no_steps_saves_nothing(folder):
    assert (job(folder, 0), names(folder)) == ([], [])


@pytest.mark.parametrize(("rescue", "left"), [(True, [4, 5]), (False, [3, 4, 5])])
def test_the_step_with_a_break_is_made_again(folder, rescue, left):
    model = {"w": np.zeros(1)}
    with tiepoint.Checkpointer(folder, save_every=2, rescue=rescue) as ckpt:
        for step in ckpt.steps(5, model):
            model["w"] += 1
            if step == 4:
                break
        assert not caught()
    assert job(folder, 5) == left


def test_a_snapshot_of_the_last_step_is_durable_when_the_loop_ends(folder):
    run(folder, "ckpt.snapshot(**at(3, extra={'epoch': 1})); die()")
    with tiepoint.Checkpointer(folder) as ckpt:
        assert list(ckpt.steps(3, {"w": np.zeros(999)})) == []
        assert names(folder) == ["step-3*"]


def test_the_function_for_metrics_is_called_at_saves_and_changes_no_random_number(folder):
    calls, drawn = [], []

    def metrics():
        calls.append(draws())
        return {"calls": len(calls)}

    seed_all(0)
    expected = [draws() for _ in range(5)]
    seed_all(0)
    job(folder, 5, lambda _: drawn.append(draws()), {"metrics": metrics}, save_every=2, rescue=True)
    assert [info.metrics["calls"] for info in tiepoint.open(folder).list()] == [1, 2, 3]
    assert drawn == expected


def test_metrics_and_plain_values_are_read_anew_and_the_values_come_back(folder):
    def during(step):
        extra["best"] = metrics["loss"] = 1 / step
        extra["seen"].append(step)

    extra, metrics = {"best": None, "seen": []}, {}
    job(folder, 2, during, {"extra": extra, "metrics": metrics})
    extra = {"best": None, "seen": [], "new": 7}
    assert job(folder, 2, during, {"extra": extra}) == []
    assert extra == {"best": 0.5, "seen": [1, 2], "new": 7}
    assert tiepoint.open(folder).latest().metrics == {"loss": 0.5}


def test_the_random_numbers_go_on_where_they_were(folder):
    def during(_):
        # Each keeps a second normal number for its next call.
        drawn.append((*draws(), random.gauss(0, 1), np.random.randn(), torch.randn(()).item()))

    drawn = []
    seed_all(0)
    for step in range(3):
        during(step)
    for seed, last in enumerate([1, 2, 3]):
        seed_all(seed)
        job(folder, last, during)
    assert drawn[3:] == drawn[:3]


def first_draws(folder, last):
    """Python's generator is seeded alike on all ranks, and the others apart."""
    seed_all(torch.distributed.get_rank())
    random.seed(0)
    drawn = []
    job(folder, last, lambda _: drawn.append(draws()))
    return drawn[0]


def test_after_a_resize_generators_stay_alike_or_apart_and_repeat_nothing(folder):
    seed_all(0)
    before = []
    job(folder, 2, lambda _: before.extend(draws()))
    first, second = in_processes(2, first_draws, folder, 3)
    assert [one == other for one, other in zip(first, second, strict=True)] == [True, False, False]
    assert not {*first, *second} & set(before)


def test_it_goes_on_from_a_save_that_has_no_random_state(folder):
    with tiepoint.Checkpointer(folder) as ckpt:
        ckpt.save("mine", {"w": np.full(1, 2.0)}, extra={"epoch": 1}, step=2)
        ckpt.save("weights", {"w": np.full(1, 9.0)}, step=9)
    seed_all(0)
    first, drawn = draws(), []
    seed_all(0)
    assert job(folder, 3, lambda _: drawn.extend(draws())) == [3]
    assert not set(first) & set(drawn)


def test_a_save_without_a_step_is_refused_by_name(ckpt):
    ckpt.save("mine", {"w": np.ones(1)}, extra={"epoch": 1})
    with pytest.raises(tiepoint.UsageError, match="'mine', was saved without step="):
        counted(ckpt, 3)


def test_a_new_object_or_dtype_needs_what_the_error_says(ckpt):
    counted(ckpt, 1)
    state = {"model": {"w": np.zeros(1, "f")}, "extra": {"data": tiepoint.data.Loader(range(9))}}
    for given, lacking in [({"cast": True}, "strict=False"), ({"strict": False}, "cast")]:
        with pytest.raises(tiepoint.LayoutError, match=lacking):
            next(ckpt.steps(2, **state, **given))
    assert list(ckpt.steps(2, **state, strict=False, cast=True)) == [2]
    assert state["model"]["w"][0] == 1


def test_a_dataset_of_another_length_is_refused_before_anything_changes(ckpt):
    counted(ckpt, 1, extra={"data": tiepoint.data.Loader(range(10))})
    model = {"w": np.zeros(1)}
    with pytest.raises(tiepoint.LayoutError, match="the dataset's length is 11, but was 10"):
        next(ckpt.steps(2, model, extra={"data": tiepoint.data.Loader(range(11))}))
    assert model["w"][0] == 0


@pytest.mark.parametrize("rename", [{"weight": "kernel"}, "net.{}".format], ids=["dict", "call"])
def test_renamed_tensors_and_their_optimizer_come_back(folder, rename):
    def trained(last):
        model = torch.nn.Linear(2, 2)
        optimizer = torch.optim.Adam(model.parameters())
        with tiepoint.Checkpointer(folder) as ckpt:
            for _ in ckpt.steps(last, model, optimizer=optimizer, rename=rename):
                model(torch.ones(2)).sum().backward()
                optimizer.step()
        return model.state_dict(), optimizer.state_dict()["state"]

    torch.testing.assert_close(trained(2), trained(2), rtol=0, atol=0)
    assert "weight" not in tiepoint.open(folder).load().model


def test_the_tokenizer_is_written_out_once_and_goes_with_a_rescue(folder, monkeypatch):
    def during(step):
        monkeypatch.setattr(given, "save_pretrained", None)
        assert step < 3

    given = tokenizer()
    with pytest.raises(AssertionError):
        job(folder, 5, during, {"tokenizer": given, "files": {"notes": "a"}}, rescue=True)
    assert {"tokenizer.json", "notes"} <= set(tiepoint.open(folder).files("step-2"))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"last": -1}, "last must be an integer"),
        ({"last": 1e3}, "last must be an integer"),
        ({"optimiser": None}, "takes no argument 'optimiser'"),
        ({"step": 1}, "takes no argument 'step'"),
        ({"extra": [1]}, "extra must be a dict"),
        ({"extra": {"tiepoint.random": 1}}, "reserved"),
        ({"extra": {"log": object()}}, r"extra\['log'\]"),
        ({"metrics": {"loss": "low"}}, "the metric 'loss'"),
        ({"timeout": 0}, "timeout must be"),
        ({"aliases": "link"}, "aliases must be"),
        ({"tokenizer": "gpt2"}, "tokenizer must have"),
        ({"files": {"notes": Path("/nonexistent")}}, "cannot read"),
    ],
)
def test_a_bad_argument_is_refused_before_the_first_step(ckpt, arguments, cause):
    with pytest.raises(tiepoint.Error, match=cause):
        next(ckpt.steps(**{"last": 3, "model": {"w": np.zeros(1)}} | arguments))
    assert not caught() and counted(ckpt, 1) == [1]


@pytest.mark.parametrize("bad", [{"aliases": "link"}, {"metrics": lambda: {"loss": 1 / 0}}])
def test_the_others_learn_of_one_ranks_failure(folder, bad):
    def body(ckpt):
        with pytest.raises((tiepoint.Error, ZeroDivisionError)) as raised:
            counted(ckpt, 2, **(bad if ckpt.rank else {}))
        return str(raised.value)

    assert "rank 1 failed" in on_threads(folder, 2, body)[0]


@pytest.mark.parametrize("number", NOTICES)
@pytest.mark.parametrize("at", [2, 4])
def test_a_notice_saves_its_step_and_raises(folder, number, at):
    with tiepoint.Checkpointer(folder, rescue=True) as ckpt:
        assert not caught()
        with pytest.raises(tiepoint.Stopped) as stopped:
            counted(ckpt, 4, lambda step: step == at and signal.raise_signal(number))
        assert names(folder) == [f"step-{at}"]
        # A second one must not cut the closing short.
        assert caught() == set(NOTICES)
    assert (stopped.value.code, stopped.value.step, caught()) == (75, at, set())
    assert names(folder) == [f"step-{at}"]


def test_the_signals_are_given_back_when_the_loop_ends_or_raises(ckpt):
    seen = []
    counted(ckpt, 1, lambda _: seen.append(caught()))
    assert (seen, caught()) == ([set(NOTICES)], set())
    with pytest.raises(ZeroDivisionError):
        counted(ckpt, 2, lambda _: 1 / 0)
    assert not caught()


def test_a_programs_own_handler_is_left_alone(ckpt):
    def during(step):
        signal.raise_signal(signal.SIGUSR1 if step == 3 else signal.SIGTERM)

    handled = []
    signal.signal(signal.SIGTERM, lambda *_: handled.append(1))
    with pytest.raises(tiepoint.Stopped) as stopped:
        counted(ckpt, 5, during)
    ckpt.close()
    signal.raise_signal(signal.SIGTERM)
    assert (stopped.value.step, handled) == (3, [1, 1, 1])


@pytest.mark.parametrize("stop_on", [[], [signal.SIGUSR1]])
def test_with_stop_on_it_takes_just_those_signals(folder, stop_on):
    seen = []
    with tiepoint.Checkpointer(folder, stop_on=stop_on) as ckpt:
        counted(ckpt, 1, lambda _: seen.append(caught()))
        assert seen == [caught()] == [set(stop_on)]
        with pytest.raises(tiepoint.Stopped):
            counted(
                ckpt, 3, lambda _: signal.raise_signal(*stop_on) if stop_on else ckpt.request_stop()
            )
    assert names(folder) == ["step-1", "step-2"]


@pytest.mark.parametrize("rescue", [False, True])
def test_after_a_rollback_it_takes_the_names_of_the_abandoned_steps(folder, rescue):
    job(folder, 5, save_every=2, rescue=rescue)
    tiepoint.open(folder).rollback("step-2")
    assert job(folder, 5, save_every=2, rescue=rescue) == [3, 4, 5]
    kept = [info.name for info in tiepoint.open(folder).list() if not info.abandoned]
    assert kept == ["step-2", "step-4", "step-5"]


@pytest.mark.filterwarnings("ignore:.*(passed over|NaN):tiepoint.CheckpointWarning")
@pytest.mark.parametrize("rescue", [False, True])
def test_after_a_nan_it_goes_on_from_the_last_sound_step_and_takes_the_names(folder, rescue):
    model = {"w": np.zeros(1)}
    with (
        pytest.raises(KeyError),
        tiepoint.Checkpointer(folder, save_every=2, rescue=rescue) as ckpt,
    ):
        for step in ckpt.steps(9, model):
            model["w"] += 1 if step < 3 else np.nan
            if step == 6:
                raise KeyError
    assert job(folder, 5, save_every=2, rescue=rescue) == [3, 4, 5]
    sound = [info.name for info in tiepoint.open(folder).list() if not info.diverged]
    assert sound == ["step-2", "step-4", "step-5"]


def test_the_loop_follows_a_rollback_that_is_loaded(folder):
    model, made = {"w": np.zeros(1)}, []
    with tiepoint.Checkpointer(folder, save_every=2, rescue=True) as ckpt:
        for step in ckpt.steps(6, model):
            model["w"] += 1
            made.append(step)
            if len(made) == 5:
                ckpt.rollback("step-2")
                ckpt.load("latest", model)
        assert made == [1, 2, 3, 4, 5, 3, 4, 5, 6]
        assert ckpt.load("latest").model["w"][0] == 6


@pytest.mark.filterwarnings("ignore:the snapshot 'step-5' could not be saved")
def test_values_that_come_to_differ_between_ranks_cost_no_earlier_step(folder):
    def body(ckpt):
        extra = {"loss": 0.0, "own": tiepoint.PerRank(ckpt.rank)}

        def during(step):
            extra["loss"] = ckpt.rank * (step >= 5) + 0.5 * step

        with pytest.raises(tiepoint.MismatchError, match="step-6.*loss"):
            counted(ckpt, 100, during, extra=extra)

    on_threads(folder, 2, body, rescue=True)
    assert names(folder) == ["step-4*"]
