"""Mistakes and oversized input get an error that says what is wrong, and change nothing."""

import json
import logging
import os
import resource
from pathlib import Path

import numpy as np
import pytest

import tiepoint
from programs import IN_PYTHON, refused
from ranks import command, on_threads
from runs import calling, names, state, value_of
from tiepoint import PerRank


class Schedule:
    def __init__(self, rate):
        self.rate = rate

    def state_dict(self):
        return {"rate": self.rate}

    def load_state_dict(self, saved):
        self.rate = saved["rate"]


@pytest.mark.parametrize(
    ("extra", "label"),
    [
        ({"scheduler": Schedule(0.02)}, "extra['scheduler']"),
        ({"average": np.zeros(2)}, "extra['average']"),
        ({"all": [{"one": Schedule(0.02)}]}, "extra['all']"),
        ({"nest": {"n": 0, "new": Schedule(0.02)}}, "extra['nest']['new']"),
        ({"position": PerRank(0)}, "extra['position']"),
        ({"loader": PerRank(Schedule(0.02), on_resize="keep")}, "extra['loader']"),
    ],
)
def test_a_strict_load_refuses_an_object_or_tensor_that_was_not_saved(ckpt, folder, extra, label):
    ckpt.save("a", state(1), extra={"sched": Schedule(1.0), "nest": {"n": 1}})
    for run in (ckpt, tiepoint.open(folder)):
        model, known = state(0), Schedule(0.02)
        with pytest.raises(tiepoint.LayoutError, match="strict=False") as caught:
            run.load("a", model, extra=extra | {"sched": known})
        assert label in str(caught.value)
        assert (model["w"][0], known.rate) == (0, 0.02)
        assert run.load("a", model, extra=extra | {"sched": known}, strict=False).missing == [label]
        assert (model["w"][0], known.rate) == (1, 1.0)


def test_a_plain_value_or_a_question_that_was_not_saved_is_only_listed(ckpt):
    ckpt.save("a", state(1))
    extra = {"epoch": 0, "asked": None, "mine": PerRank(None)}
    assert len(ckpt.load("a", extra=extra).missing) == 3
    assert extra["epoch"] == 0


def test_one_ranks_unsaved_object_leaves_every_rank_unchanged(target):
    def load(ckpt):
        ckpt.save("a", state(1), extra={"sched": Schedule(1.0)})
        model, schedule = state(0), Schedule(0.02)
        with pytest.raises(tiepoint.Error, match="scheduler"):
            ckpt.load("a", model, extra={"scheduler" if ckpt.rank == 1 else "sched": schedule})
        return model["w"][0], schedule.rate, value_of(ckpt)

    assert on_threads(target, 3, load) == [(0, 0.02, 1)] * 3


@pytest.mark.parametrize("key", ["tiepoint.optimizer", "tiepoint.module_state"])
def test_a_reserved_key_of_extra_is_named(ckpt, folder, key):
    ckpt.save("a", state(1))
    for call in (ckpt.load, tiepoint.open(folder).load, ckpt.save):
        with pytest.raises(tiepoint.UsageError, match=f"{key}.* is reserved"):
            call("a", extra={key: None})


def attach_under_a_memory_cap(folder, *paths):
    with tiepoint.Checkpointer(folder) as ckpt:
        ckpt.save("a", state(1))
        in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (in_use + (400 << 20), resource.RLIM_INFINITY))
        with pytest.raises(tiepoint.LimitError, match="more than the limit .*data"):
            ckpt.save("b", state(2), files={Path(path).name: Path(path) for path in paths})


@pytest.mark.parametrize(
    ("mebibytes", "attached"),
    [
        ({"data": 3072}, ["data"]),
        ({"a/data": 600, "a/b/data": 600}, ["a"]),
        ({"a/data": 500, "b/data": 500, "data": 500}, ["a", "b", "data"]),
    ],
)
def test_paths_that_hold_too_much_are_refused_unread(folder, tmp_path, mebibytes, attached):
    for name, size in mebibytes.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        with open(tmp_path / name, "wb") as file:
            file.truncate(size << 20)
    command(*calling(attach_under_a_memory_cap, folder, *(tmp_path / name for name in attached)))
    assert names(folder) == ["a"]


def test_a_path_without_an_end_is_refused_unread(ckpt, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(tiepoint.UsageError, match="pipe.* no plain files"):
        ckpt.save("a", files={"log": tmp_path / "pipe"})


def test_log_records_hold_only_plain_values(ckpt, tmp_path, caplog):
    with caplog.at_level(logging.DEBUG, logger="tiepoint"):
        info = ckpt.save("a", state(1), step=3, metrics={"loss": np.float32(0.5)})
        value_of(ckpt)
        tiepoint.copy(info.path, tmp_path / "other")
    written = [json.loads(json.dumps(vars(record))) for record in caplog.records]
    found = [record["checkpoint"] for record in written if "checkpoint" in record]
    summaries = [(one["name"], one["step"], one["metrics"]) for one in found]
    assert summaries == [("a", 3, {"loss": 0.5})] * 3
    assert found[0]["timings"]["bytes"] == info.size


@pytest.mark.parametrize("stem", ["model.safetensors", "pytorch_model.bin"])
def test_an_index_with_a_trailing_comma_gets_the_parsers_message(stem, folder, tmp_path):
    (source := tmp_path / "source").mkdir()
    index = '{\n  "metadata": {"loss": NaN},\n  "weight_map": {"w": "shard",}\n}\n'
    (source / f"{stem}.index.json").write_text(index)
    message = refused("import", source, folder / "a", program=IN_PYTHON)
    assert all(words in message for words in ("index.json' is not valid JSON", "line 3")), message
    assert "truncated" not in message
