"""Follows training_job.py through its restarts."""

import itertools
from pathlib import Path

import numpy as np

import tiepoint
from bench.testbed import until

SCRIPT = Path(__file__).with_name("training_job.py")


class Training:
    def __init__(self, folder, last=None):
        folder.mkdir(exist_ok=True)
        self.folder, self.run = folder, folder / "run"
        self.arguments = [SCRIPT, self.run, folder]
        (folder / "steps").touch()
        if last is not None:
            self.end_at(last)

    def launches(self):
        """The steps that each has made."""
        parts = (self.folder / "steps").read_text().split("start\n")[1:]
        return [list(map(int, part.split())) for part in parts]

    def await_launch(self, number, seconds=300):
        """Until that launch, counted from 1, has made a few steps."""
        until(
            lambda: any(len(steps) >= 3 for steps in self.launches()[number - 1 :]),
            f"launch {number} in {self.folder}",
            seconds,
        )

    def pid(self, rank):
        return int((self.folder / f"pid-{rank}").read_text())

    def end_at(self, step):
        (self.folder / "next").write_text(str(step))
        (self.folder / "next").rename(self.folder / "last")
        self.last = step

    def end_soon(self):
        self.end_at(self.launches()[-1][-1] + 10)

    def repeats(self):
        """How many steps each restart has made again."""
        return [old[-1] + 1 - new[0] for old, new in itertools.pairwise(self.launches())]

    def weights(self):
        with tiepoint.Checkpointer(self.run) as ckpt:
            loaded = ckpt.load("last")
        assert loaded.info.step == self.last
        return {name: np.asarray(tensor).tobytes() for name, tensor in loaded.model.items()}
