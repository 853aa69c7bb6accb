import argparse
import collections
import datetime
import decimal
import enum
import fractions
import io
import json
import os
import pickle
import random
import types
import uuid
import zoneinfo
from pathlib import Path, PureWindowsPath

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

import tiepoint
from checks import assert_same, numbered, weights
from models import Tied, from_pretrained, tiny, train
from programs import IN_PYTHON, NATIVE, on_terminal, refused, run
from tiepoint._core import dtypes as _dtypes

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.fixture
def file(tmp_path):
    return tmp_path / "état 1.pt"


@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "before-1.6"])
def test_a_training_state_resumes(zipped, file, ckpt, folder):
    model, other = Tied(), Tied(1)
    optimizer, resumed = (torch.optim.AdamW(one.parameters()) for one in (model, other))
    train(model, optimizer, range(2))
    plain = {
        "epoch": 3,
        "random": [random.getstate(), np.random.get_state(), torch.get_rng_state()],
        "kinds": (
            np.float32(0.5),
            b"\xff",
            {1},
            torch.Size([2]),
            torch.half,
            collections.Counter("aa"),
        ),
    }
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()} | plain
    torch.save(state, file, _use_new_zipfile_serialization=zipped)
    info = tiepoint.import_torch(file, folder / "a", step=2)
    assert (info.step, info.ties) == (2, [["embed.weight", "head.weight"]])
    extra = {"optimizer": resumed} | dict.fromkeys(plain)
    ckpt.load("a", other, extra=extra)
    assert_same({key: extra[key] for key in plain}, plain)
    train(model, optimizer, range(2, 4))
    train(other, resumed, range(2, 4))
    assert_same(weights(other), weights(model))


def test_views_parameters_and_every_dtype(file, folder):
    base = numbered(1100, 1000)
    tensors = {
        name: numbered(4, 8, dtype=torch.uint8).view(getattr(torch, name))
        for name in _dtypes.STORED_NAME
        if name != "bool"
    }
    tensors |= {"transposed": base.T, "window": base[3:7, 5::2], "expanded": base[0].expand(2, -1)}
    tensors |= {"scalar": base[1, 1], "none": base[:0], "parameter": torch.nn.Parameter(base[2])}
    tensors["bool"] = base[0] > 3
    torch.save(tensors, file)
    tiepoint.import_torch(file, folder / "a")
    assert_same(tiepoint.open(folder).load("a").model, tensors)


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_no_code_of_a_pickle_runs(file, folder, tmp_path):
    objects = {"arguments": argparse.HelpFormatter, "list": [1, MakesFolder(tmp_path / "ran")]}
    torch.save({"state_dict": {"w": numbered(2)}} | objects, file)
    dcp.save({"model": {"w": numbered(2)}} | objects, checkpoint_id=tmp_path / "dcp")
    for name, source in (("a", file), ("b", tmp_path / "dcp")):
        with pytest.raises(tiepoint.LayoutError, match=r"HelpFormatter.*list.1 \(posix.mkdir"):
            tiepoint.import_torch(source, folder / name)
        with pytest.warns(tiepoint.CheckpointWarning, match="None in place of 'arguments"):
            tiepoint.import_torch(source, folder / name, drop_objects=True)
        assert tiepoint.open(folder).load(name).extra["list"] == [1, None]
    (tmp_path / "dcp" / ".metadata").write_bytes(pickle.dumps(objects["list"][1]))
    with pytest.raises(tiepoint.CorruptionError, match=".metadata"):
        tiepoint.import_torch(tmp_path / "dcp", folder / "c")
    assert not (tmp_path / "ran").exists()


class Mode(enum.Enum):
    TRAIN = "train"


class Trainer:
    class Stage(enum.IntEnum):
        TUNE = 2


class Settings(dict):
    pass


NOON = datetime.datetime(2024, 7, 1, 12, 0, 0, 5)
ARGUMENTS = {
    "nested": (types.SimpleNamespace(empty=argparse.Namespace()), {"empty": {}}),
    "paths": ([Path("/data/é"), Path(), PureWindowsPath("C:/a/b")], ["/data/é", ".", "C:\\a\\b"]),
    "latin": (Path(os.fsdecode(b"\xe9")), b"\xe9"),
    "by_path": ({Path("a"): 1, Mode.TRAIN: 2}, {"a": 1, "train": 2}),
    "enums": ((Mode.TRAIN, Trainer.Stage.TUNE), ("train", 2)),
    "devices": ([torch.device("cpu"), torch.device("cuda", 1)], ["cpu", "cuda:1"]),
    "time": ([NOON, NOON.date(), NOON.time()], [NOON.isoformat(), "2024-07-01", "12:00:00.000005"]),
    "utc": (NOON.replace(tzinfo=datetime.timezone.utc), f"{NOON.isoformat()}+00:00"),
    "zone": (NOON.replace(tzinfo=zoneinfo.ZoneInfo("Europe/Paris")), f"{NOON.isoformat()}+02:00"),
    "elapsed": (datetime.timedelta(days=1, milliseconds=500), 86400.5),
    "milestones": (range(9, 0, -4), [9, 5, 1]),
    "losses": (collections.deque([0.5, Path("a")], maxlen=3), [0.5, "a"]),
    "exact": ([decimal.Decimal("0.10"), fractions.Fraction(1, 3)], ["0.10", "1/3"]),
    "id": (uuid.UUID(int=1), "00000000-0000-0000-0000-000000000001"),
    "bytes": ([bytearray(b"\xff"), bytearray()], [b"\xff", b""]),
    "settings": (Settings(rate=Settings(peak=0.1)), {"rate": {"peak": 0.1}}),
    "np": ([np.dtype("f2"), np.float32, np.str_("é"), 1j], [np.dtype("f2"), np.float32, "é", 1j]),
}  # fmt: skip


@pytest.mark.parametrize("protocol", [1, 2, 5, "dcp"])
def test_a_scripts_arguments_become_plain_values(protocol, file, folder):
    arguments = argparse.Namespace(**{name: saved for name, (saved, _) in ARGUMENTS.items()})
    state = {"model": {"w": numbered(2)}, "args": arguments}
    if protocol == "dcp":
        dcp.save(state, checkpoint_id=file)
    else:
        torch.save(state, file, pickle_protocol=protocol)
    tiepoint.import_torch(file, folder / "a")
    expected = {name: plain for name, (_, plain) in ARGUMENTS.items()}
    assert tiepoint.open(folder).load("a").extra["args"] == expected


@pytest.mark.parametrize(
    ("pickled", "plain"),
    [
        (b"cpathlib\nPosixPath\n(V/\nVa\nVb\ntR", "/a/b"),
        (b"cpathlib._local\nPosixPath\n(V/a\nVb\ntR", "/a/b"),
        (b"cpathlib\nWindowsPath\n(VC:/\nVa\ntR", "C:\\a"),
        (b"c__builtin__\ngetattr\n(ctrain\nMode\nVEVAL\ntR", "EVAL"),
    ],
)
def test_what_other_pythons_pickle_is_read(pickled, plain, file, folder):
    torch.save({"w": numbered(2), "value": "X"}, file, _use_new_zipfile_serialization=False)
    file.write_bytes(file.read_bytes().replace(b"X\1\0\0\0X", pickled))
    tiepoint.import_torch(file, folder / "a")
    assert tiepoint.open(folder).load("a").extra["value"] == plain


def test_what_has_no_one_plain_value_is_refused_by_name(file, folder):
    args = argparse.Namespace(clash={Path("a"): 1, "a": 2}, steps=range(10**30), rate=0.1)
    args.error, args.itself = OSError("a"), args
    torch.save({"w": numbered(2), "args": args}, file)
    with pytest.raises(tiepoint.LayoutError, match="args.clash.*args.steps.*args.error.*itself"):
        tiepoint.import_torch(file, folder / "a")
    with pytest.warns(tiepoint.CheckpointWarning):
        tiepoint.import_torch(file, folder / "a", drop_objects=True)
    assert tiepoint.open(folder).load("a").extra["args"]["rate"] == 0.1


def test_the_model_is_found_or_named(file, folder):
    torch.save({"generator": {"w": numbered(2)}, "critic": {"v": numbered(3)}}, file)
    with pytest.raises(tiepoint.NotFoundError, match="model_key.*'generator', 'critic'"):
        tiepoint.import_torch(file, folder / "a")
    run("import", file, folder / "a", "--model-key=critic", program=IN_PYTHON)
    loaded = tiepoint.open(folder).load("a")
    assert_same([loaded.model, loaded.extra["generator"]], [{"v": numbered(3)}, {"w": numbered(2)}])
    torch.save(Tied(), file)
    with pytest.raises(tiepoint.LayoutError, match="'models.Tied', not a dict"):
        tiepoint.import_torch(file, folder / "b")


@pytest.mark.parametrize("zipped", [True, False])
def test_a_truncated_file_says_so(zipped, file, folder):
    torch.save({"w": numbered(1000)}, file, _use_new_zipfile_serialization=zipped)
    for length in (file.stat().st_size - 30, 100, 0):
        os.truncate(file, length)
        with pytest.raises(tiepoint.CorruptionError, match="état 1.pt' is truncated"):
            tiepoint.import_torch(file, folder / "a")


def test_a_flipped_bit_is_found_if_the_file_has_checksums(file, folder):
    torch.save({"w": numbered(1000)}, file)
    damaged = bytearray(file.read_bytes())
    damaged[len(damaged) // 2] ^= 1
    file.write_bytes(damaged)
    with pytest.raises(tiepoint.CorruptionError, match="fails its checksum"):
        tiepoint.import_torch(file, folder / "a")
    assert not tiepoint.open(folder).list()
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        torch.save({"w": numbered(1000)}, file)
    tiepoint.import_torch(file, folder / "a")


def test_a_folder_of_pickled_shards(folder, tmp_path):
    model, source = tiny("gpt2"), tmp_path / "source"
    model.config.save_pretrained(source)
    shard_of = {name: f"pytorch_model-0000{len(name) % 2}.bin" for name in model.state_dict()}
    for shard in set(shard_of.values()):
        torch.save(
            {n: t for n, t in weights(model).items() if shard_of[n] == shard}, source / shard
        )
    (source / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shard_of}))
    assert "python -m tiepoint import" in refused("import", source, folder / "a", program=NATIVE)
    assert "GB of" in on_terminal(*IN_PYTHON, "import", source, folder / "a")
    assert_same(weights(from_pretrained(type(model), folder / "a")), weights(model))
    (source / shard).write_text("version 1\noid sha256:00\nsize 9\n")
    assert "Git LFS pointer" in refused("import", source, folder / "b", program=IN_PYTHON)
    (source / shard).unlink()
    assert "a shard is missing" in refused("import", source, folder / "b", program=IN_PYTHON)
    assert "a  " in run("ls", folder, program=IN_PYTHON).stdout


def test_an_incomplete_dcp_folder_says_what_it_lacks(folder, tmp_path):
    source = tmp_path / "dcp"
    dcp.save({"model": {"w": numbered(1000)}, "log": io.BytesIO(b"a")}, checkpoint_id=source)
    tiepoint.import_torch(source, folder / "a")
    assert tiepoint.open(folder).load("a").extra["log"].getvalue() == b"a"
    os.truncate(source / "__0_0.distcp", 2000)
    with pytest.raises(tiepoint.CorruptionError, match="__0_0.distcp' is truncated"):
        tiepoint.import_torch(source, folder / "b")
    (source / "__0_0.distcp").unlink()
    with pytest.raises(tiepoint.NotFoundError, match="a shard is missing"):
        tiepoint.import_torch(source, folder / "b")
    (source / ".metadata").rename(source / "__0_0.distcp")
    with pytest.raises(tiepoint.NotFoundError, match="did not finish"):
        tiepoint.import_torch(source, folder / "b")


def test_a_permuted_tensor_of_several_windows(file, folder):
    saved = {"w": numbered(5, 700, 1001).permute(2, 0, 1), "v": numbered(3_000_000)[::2]}
    torch.save(saved, file)
    tiepoint.import_torch(file, folder / "a")
    assert_same(tiepoint.open(folder).load("a").model, saved)
