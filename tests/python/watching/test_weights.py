"""Reader.weights gives what an inference engine would read from the files."""

import tracemalloc
from pathlib import Path

import pytest
import torch

import tiepoint
from checks import assert_same, numbered, on_disk
from models import tiny
from tiepoint._core import frameworks


def test_it_gives_the_files_own_names(target):
    model = tiny("mixtral", tie_word_embeddings=True)
    with tiepoint.Checkpointer(target) as ckpt:
        parts, extra = {"ema": {"w": numbered(2)}}, {"t": numbered(3)}
        info = ckpt.save("a", model, parts=parts, extra=extra, max_file_size=4000)
    run = tiepoint.open(target, transport="grpc")
    found = dict(run.weights())
    assert "lm_head.weight" not in found and any("block_sparse_moe" in name for name in found)
    assert_same(found, on_disk(info))
    assert_same(dict(run.weights(info, part="ema")), parts["ema"])
    with pytest.raises(tiepoint.NotFoundError, match="no part 'state'"):
        run.weights(part="state")


def test_a_flipped_bit_is_refused_by_name(ckpt, folder):
    path = Path(ckpt.save("a", {"w": numbered(100)}).path, "model.safetensors")
    contents = bytearray(path.read_bytes())
    contents[-1] ^= 1
    path.write_bytes(contents)
    with pytest.raises(tiepoint.CorruptionError, match="'w'"):
        next(tiepoint.open(folder).weights())


def test_its_memory_is_bounded(ckpt, folder, monkeypatch):
    ckpt.save("a", {f"w{n}": torch.zeros(16 << 20, dtype=torch.uint8) for n in range(16)})
    # tracemalloc sees NumPy's memory, and not PyTorch's.
    monkeypatch.setattr(frameworks, "for_new_tensors", lambda: None)
    tracemalloc.start()
    try:
        assert sum(array.size for _, array in tiepoint.open(folder).weights()) == 256 << 20
        assert 64 << 20 < tracemalloc.get_traced_memory()[1] < 100 << 20
    finally:
        tracemalloc.stop()


def test_the_checkpoint_is_held_until_it_is_closed(folder):
    with tiepoint.Checkpointer(folder, keep_last=1) as ckpt:
        ckpt.save("a", {"w": numbered(2), "v": numbered(3)})
        held = tiepoint.open(folder).weights()
        ckpt.save("b", {"w": numbered(2)})
        assert next(held)[0] == "v"
        assert [info.name for info in ckpt.list()] == ["a", "b"]
        held.close()
        ckpt.save("c", {"w": numbered(2)})
        assert [info.name for info in ckpt.list()] == ["c"]
