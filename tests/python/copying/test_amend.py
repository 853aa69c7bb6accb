"""`tiepoint amend`, and the files that a save attaches."""

import json
import time
from pathlib import Path

import numpy as np
import pytest
import transformers

import tiepoint
from checks import assert_same, weights
from models import tiny, tokenizer
from ranks import command
from trainers import trained, trainer


def test_an_edited_config_is_accepted(ckpt, folder, tmp_path):
    model = tiny("llama")
    files = {"gone.txt": "a", "large/data": b"b" * 600_000, "last.txt": "c"}
    saved = ckpt.save("a", model, files=files)
    ckpt.save("b", model)
    ckpt.pin("a")
    path = Path(saved.path)
    config = json.loads((path / "config.json").read_text()) | {"use_cache": False, "note": "mine"}
    (path / "config.json").write_text(json.dumps(config))
    (path / "gone.txt").unlink()
    (path / "large/data").write_bytes(b"d" * 300_000)
    (path / "notes.txt").write_text("mine")
    inode = (path / "model.safetensors").stat().st_ino
    for words in (
        ["export", path, tmp_path / "out"],
        ["import", path, folder / "c"],
        ["ls", folder],
    ):
        assert "`tiepoint amend`" in command("tiepoint", *words, check=False).stderr

    result = command("tiepoint", "amend", path)
    assert result.stdout == "amended a\n" and result.stderr.count("\n") == 3
    assert "'gone.txt', which is removed" in result.stderr and "now has 300 kB" in result.stderr
    ckpt.verify("a")
    info = ckpt.list()[0]
    assert (info.name, info.sequence, info.pinned, info.damage) == ("a", saved.sequence, True, None)
    assert json.loads(ckpt.read_file("a", "config.json")) == config
    assert_same(ckpt.load("a").model, weights(model))
    assert (path / "model.safetensors").stat().st_ino == inode
    assert (path / "notes.txt").exists() and not list(folder.rglob("*.replaced"))
    command("tiepoint", "export", path, tmp_path / "out")
    assert tiepoint.amend(path) == [] and ckpt.latest().name == "b"


def test_an_amended_checkpoint_is_pruned_whole(folder):
    with tiepoint.Checkpointer(folder, keep_last=1) as ckpt:
        path = Path(ckpt.save("a", {"w": np.ones(10**6)}, files={"x": "1"}).path)
        (path / "x").write_text("2")
        assert tiepoint.amend(folder / "latest") == ["x"]
        ckpt.save("b", {})
    assert not path.exists()


@pytest.mark.parametrize(
    "file", ["model-00001-of-00002.safetensors", "model.safetensors.index.json"]
)
def test_tensors_and_their_tables_are_never_accepted(ckpt, file):
    tensors = {"a": np.ones(10**6), "b": np.ones(3)}
    path = Path(ckpt.save("a", tensors, files={"x": "1"}, max_file_size=99).path)
    (path / "x").write_text("2")
    time.sleep(0.05)  # A file's times have a coarse clock.
    with (path / file).open("r+b") as opened:
        opened.seek(-1, 2)
        opened.write(b"!")
    before = (path / "tiepoint.json").read_bytes()
    with pytest.raises(tiepoint.UsageError, match=f"{file}.*cannot be amended"):
        tiepoint.amend(path)
    assert (path / "tiepoint.json").read_bytes() == before


def test_only_folders_can_be_amended(served):
    with pytest.raises(tiepoint.UsageError, match="in a folder"):
        tiepoint.amend(f"{served}/a")


def test_a_tokenizer_makes_a_pipeline(ckpt):
    path = ckpt.save("a", tiny("llama"), tokenizer=tokenizer()).path
    assert transformers.pipeline("text-generation", path)("3 4", max_new_tokens=2)
    with pytest.raises(tiepoint.UsageError, match="save_pretrained"):
        ckpt.save("b", {}, tokenizer="gpt2")


def test_a_folder_is_attached_and_text_that_is_a_path_warns(ckpt, tmp_path):
    (code := tmp_path / "code/inner").mkdir(parents=True)
    (code / "a.py").write_text("pass")
    ckpt.save("a", {}, files={"src": code.parent, ".": code})
    assert ckpt.read_file("a", "src/inner/a.py") == ckpt.read_file("a", "a.py") == b"pass"
    (code / ".git").mkdir()
    with pytest.warns(tiepoint.CheckpointWarning, match="without '.git'"):
        ckpt.save("b", {}, files={"src": code})
    with pytest.warns(tiepoint.CheckpointWarning, match="give pathlib.Path"):
        ckpt.save("c", {}, files={"a.py": str(code / "a.py"), "long": "x" * 9999, "odd": "\0"})


@pytest.mark.usefixtures("forget_the_accelerator")
def test_the_model_alone_is_exported(folder, tmp_path):
    trained(trainer(folder, max_steps=2))
    command("tiepoint", "export", "--model-only", folder / "latest", tmp_path / "out")
    left = sorted(path.name for path in (tmp_path / "out").iterdir())
    assert left == ["config.json", "generation_config.json", "model.safetensors"]


def test_nothing_is_removed_through_a_linked_subfolder(ckpt, folder, tmp_path):
    ckpt.save("a", {"w": np.ones(2)}, files={"words/list.txt": "a"})
    (folder / "a/words").rename(tmp_path / "words")
    (folder / "a/words").symlink_to(tmp_path / "words")
    assert "clear up" not in command("tiepoint", "amend", folder / "a").stderr
    assert tiepoint.amend(folder / "a") == []
    assert (tmp_path / "words/list.txt").read_text() == "a"
