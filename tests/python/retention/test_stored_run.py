"""Runs as each release stored them. tests/formats/run-vN is never changed."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import tiepoint
from ranks import on_threads

STORED = Path(__file__).parents[2] / "formats"


def test_a_run_of_release_1_resumes_saves_and_prunes(folder):
    shutil.copytree(STORED / "run-v1", folder)

    def resume(ckpt):
        model, cursor = {"w": np.zeros(4, np.int32)}, tiepoint.PerRank(None)
        assert ckpt.load("latest", model, extra={"cursor": cursor}).info.step == 2
        assert (model["w"].tolist(), cursor.value) == ([2, 3, 4, 5], [2, ckpt.rank])
        ckpt.save("step-3", model, extra={"cursor": cursor}, step=3)
        return [(info.name, info.sequence, info.pinned) for info in ckpt.list()]

    assert on_threads(folder, 2, resume, keep_last=1)[0] == [
        ("step-1", 1, True),
        ("step-3", 3, False),
    ]
    assert sorted(os.listdir(folder)) == [".tiepoint", "step-1", "step-3"]


def test_a_run_of_release_2_resumes_from_its_rescue_and_not_from_the_nan_after_it(folder):
    """Release 2 took step-4 for the latest."""
    shutil.copytree(STORED / "run-v2", folder)
    with tiepoint.Checkpointer(folder, keep_last=1, save_every=1) as ckpt:
        assert [(one.name, one.pinned, one.rescued, one.diverged) for one in ckpt.list()] == [
            ("step-1", True, False, []),
            ("step-2", False, False, []),
            ("step-3", False, True, []),
            ("step-4", False, False, ["w"]),
        ]
        for one in ckpt.list():
            ckpt.verify(one)
        model, cursor = {"w": np.zeros(4, np.float32)}, tiepoint.PerRank(None)
        with pytest.warns(tiepoint.CheckpointWarning, match="step-4"):
            ckpt.load("latest", model, extra={"cursor": cursor})
        assert (model["w"].tolist(), cursor.value) == ([3] * 4, [3, 0])
        ckpt.save("step-4", model, extra={"cursor": cursor}, step=4)
        assert [(one.name, one.sequence) for one in ckpt.list()] == [("step-1", 1), ("step-4", 5)]


def test_without_that_nan_it_has_the_latest_that_release_2_gave(folder):
    shutil.copytree(STORED / "run-v2", folder, ignore=shutil.ignore_patterns("step-4"))
    assert tiepoint.open(folder).latest().id == "216ae0e689212cac227f3d072e020ad6"
