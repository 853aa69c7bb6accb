"""Runs the stock Trainer and ours side by side, with the stock one as the control."""

import warnings

import torch

import published
from checks import assert_same
from tiepoint.transformers import TrainerMixin
from trainers import stopped, trained

STOP = 3


def with_mixin(stock):
    return type(stock.__name__, (TrainerMixin, stock), {})


def files_of(folder):
    """The model's files. The others are each trainer's own."""
    patterns = ("*config*.json", "modules.json", "*.safetensors", "token*")
    paths = (path.relative_to(folder) for pattern in patterns for path in folder.rglob(pattern))
    # Where a subclass writes the weights its own way, our file for them is left empty.
    return {str(path) for path in paths if path.parts[0] not in ("state", "no_model.safetensors")}


def compare(tmp_path, make, stock):
    """`make(kind, folder)` gives a new trainer of that class, which saves at step 2 of 4.

    Ours must write the same model files as the stock one, and after a stop and a resume must have
    the weights of the stock one's unbroken run. Returns the two folders of step 2.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        expected = trained(make(stock, tmp_path / "stock"))
    ours = with_mixin(stock)
    stopped(make(ours, tmp_path / "ours"), STOP)
    folders = [tmp_path / name / "checkpoint-2" for name in ("ours", "stock")]
    assert files_of(folders[0]) == files_of(folders[1])
    for path in {
        (folders[1] / name).parent.relative_to(folders[1]) for name in files_of(folders[1])
    }:
        assert_same(*(published.in_folder(folder / path) for folder in folders), str(path))
    resumed = make(ours, tmp_path / "ours")
    torch.rand(3)
    assert_same(trained(resumed, True), expected)
    return folders
