"""A run as release 1 stored it, on two ranks. tests/formats/run-v1 is never changed."""

import os
import shutil
from pathlib import Path

import numpy as np

import tiepoint
from ranks import on_threads

STORED = Path(__file__).parents[2] / "formats" / "run-v1"


def test_a_run_of_release_1_resumes_saves_and_prunes(folder):
    shutil.copytree(STORED, folder)

    def resume(ckpt):
        model, cursor = {"w": np.zeros(4, np.int32)}, tiepoint.PerRank(None)
        assert ckpt.load("latest", model, extra={"cursor": cursor}).info.step == 2
        assert (model["w"].tolist(), cursor.value) == ([2, 3, 4, 5], [2, ckpt.rank])
        ckpt.save("step-3", model, step=3)
        return [(info.name, info.sequence, info.pinned) for info in ckpt.list()]

    assert on_threads(folder, 2, resume, keep_last=1)[0] == [
        ("step-1", 1, True),
        ("step-3", 3, False),
    ]
    assert sorted(os.listdir(folder)) == [".tiepoint", "step-1", "step-3"]
