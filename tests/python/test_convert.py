"""tiepoint import, export and diff, against what safetensors, transformers and PyTorch do."""

import json
import os
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from safetensors.torch import load_file, save_file
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

import tiepoint
import training
from checks import assert_same, numbered, weights
from models import FAMILIES, Tied, from_pretrained, tiny
from programs import differences, on_terminal, refused, run
from ranks import in_processes
from tiepoint import _dtypes

INDEX = "model.safetensors.index.json"
POINTER = "version https://git-lfs.example/spec/v1\noid sha256:" + "0" * 64 + "\nsize 548105171\n"
FLOATS = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32, "f64": torch.float64}


def tensors_in(folder):
    return {n: t for file in Path(folder).glob("*.safetensors") for n, t in load_file(file).items()}


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {p.relative_to(folder): p.read_bytes() for p in files if p.name != "tiepoint.json"}


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    tiny("llama").save_pretrained(folder, max_shard_size="6KB")
    assert len(shards(folder)) > 2
    return folder


@pytest.fixture
def source(published, tmp_path):
    return shutil.copytree(published, tmp_path / "source")


def shards(folder):
    return sorted(folder.glob("model-*.safetensors"))


def change_index(folder, change):
    index = json.loads((folder / INDEX).read_text())
    index["weight_map"] = {name: change(file) for name, file in index["weight_map"].items()}
    (folder / INDEX).write_text(json.dumps(index, indent=2))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_comes_back_unchanged_and_loads_on_the_way(family, served, tmp_path):
    model = tiny(family)
    model.save_pretrained(tmp_path / "in")
    run("import", tmp_path / "in", f"{served}/a", "--step=3")
    other = tiny(family, seed=1)
    assert tiepoint.open(served).load("a", other).info.step == 3
    assert_same(weights(other), weights(model))
    run("export", f"{served}/latest", tmp_path / "out", "--max-file-size=8KB")
    assert_same(tensors_in(tmp_path / "out"), tensors_in(tmp_path / "in"))
    assert (tmp_path / "out" / INDEX).exists()
    assert_same(weights(from_pretrained(type(model), tmp_path / "out")), weights(model))
    assert not differences(tmp_path / "in", f"{served}/a")


def within_experts(parameter):
    """Gate and up lie side by side on the second axis, so the middle rank holds some of both."""
    return torch.distributed.tensor.Shard({(3, 48, 16): 1, (3, 16, 24): 2}.get(parameter.shape, 0))


def load_experts(target):
    results = []
    for wrap in ("rows", "columns", "flat"):
        model = tiny("mixtral", seed=1)
        if wrap == "flat":
            model = FullyShardedDataParallel(model, device_id=torch.device("cpu"))
        else:
            fully_shard(model, shard_placement_fn=within_experts if wrap == "columns" else None)
        with tiepoint.Checkpointer(target) as ckpt:
            ckpt.load("published", model)
            results.append(ckpt.save(wrap, model).name)
    return results


def test_published_experts_load_into_a_sharded_model(folder, tmp_path):
    model = tiny("mixtral")
    model.save_pretrained(tmp_path / "in")
    assert any(".experts.2.w3." in name for name in tensors_in(tmp_path / "in"))
    run("import", tmp_path / "in", folder / "published")
    for name in in_processes(3, load_experts, folder)[0]:
        assert_same(tiepoint.open(folder).load(name).model, weights(model))


def test_a_missing_expert_is_refused_by_name(ckpt, tmp_path):
    tiny("mixtral").save_pretrained(tmp_path / "in")
    stored = tensors_in(tmp_path / "in")
    ckpt.save("a", {n: t for n, t in stored.items() if "1.block_sparse_moe.experts.1.w2" not in n})
    with pytest.raises(tiepoint.LayoutError, match=r"layers.1.mlp.experts.down_proj.* make \[2,"):
        ckpt.load("a", tiny("mixtral"))


def test_cut_and_transposed_tensors_are_read_into_place():
    from tiepoint._adapters.transformers_names import Assembly
    from tiepoint._layout import layout_of

    stored = {"a": numbered(4, 6), "b": -numbered(4, 6)}

    def made(a, b):
        return torch.chunk(torch.transpose(torch.stack([a, b], 1), 0, 2), 2, dim=0)[1]

    expected, local = made(*stored.values()), torch.zeros(17)
    assembly = made(*(Assembly.of(name, (4, 6)) for name in stored))
    layout = layout_of(tiepoint.Shard.flat(local, expected.shape, 5), "w")
    for name, pieces in assembly.sources(layout, "w"):
        for view, (row, column), (rows, columns), *_ in pieces:
            view.copy_(stored[name][row : row + rows, column : column + columns])
    assert_same(local, expected.flatten()[5:22])


def linked_into_a_cache(folder):
    (blobs := folder.parent / "blobs").mkdir()
    for number, path in enumerate(list(folder.iterdir())):
        path.rename(blobs / str(number))
        path.symlink_to(f"../blobs/{number}")


def saved_on_windows(folder, encoding="utf-8-sig", prefix=".\\"):
    change_index(folder, lambda file: prefix + file)
    (folder / INDEX).write_bytes(
        (folder / INDEX).read_text().replace("\n", "\r\n").encode(encoding)
    )


def with_gaps(folder):
    last = shards(folder)[-1]
    last.rename(folder / "model-00017-of-00032.safetensors")
    change_index(folder, lambda f: "model-00017-of-00032.safetensors" if f == last.name else f)


def without_metadata(folder):
    for path in shards(folder):
        save_file({name: tensor.clone() for name, tensor in load_file(path).items()}, path)
    weight_map = json.loads((folder / INDEX).read_text())["weight_map"]
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))


def with_clutter(folder):
    for name in ("pytorch_model.bin", ".gitattributes", "onnx/model.onnx", "flax_model.msgpack"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(POINTER)
    save_file({"stale": torch.ones(1)}, folder / "model-00001-of-00099.safetensors")


@pytest.mark.parametrize(
    "mess",
    [
        linked_into_a_cache,
        saved_on_windows,
        lambda folder: saved_on_windows(folder, "utf-16", "C:\\Users\\Zoé\\"),
        with_gaps,
        without_metadata,
        with_clutter,
        lambda folder: (folder / INDEX).unlink(),
        lambda folder: folder.rename(folder.parent / "mon modèle 模型 'v2'"),
    ],
)
def test_a_folder_as_people_have_it_gives_the_same_bytes(mess, source, published, folder):
    run("import", published, folder / "clean")
    run("import", mess(source) or source, folder / "messy")
    assert contents(folder / "messy") == contents(folder / "clean")


def cut(path, length):
    os.truncate(path, length if length >= 0 else path.stat().st_size + length)


def dangling(path):
    path.unlink()
    path.symlink_to("../blobs/gone")


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda path: path.write_text(POINTER), "Git LFS pointer"),
        (lambda path: cut(path, -8), "is truncated: it has"),
        (lambda path: cut(path, 40), "is truncated: it ends within its header"),
        (lambda path: cut(path, 0), "is truncated"),
        (lambda path: path.write_text("<!DOCTYPE html><p>Sign in</p>"), "is a web page"),
        (lambda path: path.write_bytes(path.read_bytes() + b"0"), "is damaged"),
        (lambda path: torch.save({}, path), "python -m tiepoint import"),
        (lambda path: save_file({}, path), "which lacks it"),
        (Path.unlink, "a shard is missing"),
        (dangling, "symbolic link"),
    ],
)
def test_a_bad_shard_is_named_with_what_befell_it(damage, words, source, folder):
    shard = shards(source)[1]
    damage(shard)
    message = refused("import", source, folder / "a")
    assert words in message and shard.name in message
    assert not tiepoint.open(folder).list()


def test_other_things_that_cannot_be_imported(source, folder, tmp_path):
    run("import", source, folder / "a")
    assert "exists" in refused("import", source, folder / "a")
    run("import", source / INDEX, folder / "a", "--overwrite")
    assert "a checkpoint already" in refused("import", folder / "a", folder / "b", code=2)
    assert "there is no" in refused("import", tmp_path / "absent", folder / "b")
    (source / "tokenizer.json").write_text(POINTER)
    assert "tokenizer.json' is a Git LFS pointer" in refused("import", source, folder / "b")
    cut(source / INDEX, -20)
    assert "may be truncated" in refused("import", source, folder / "b")
    (source / INDEX).unlink()
    shards(source)[0].unlink()
    assert "a shard is missing" in refused("import", source, folder / "b")
    assert [info.name for info in tiepoint.open(folder).list()] == ["a"]


def test_the_ties_that_safetensors_notes_are_imported(folder, tmp_path):
    model = Tied()
    safetensors.torch.save_model(model, tmp_path / "tied.safetensors")
    run("import", tmp_path / "tied.safetensors", folder / "a")
    loaded = tiepoint.open(folder).load("a")
    assert loaded.info.ties == [["embed.weight", "head.weight"]]
    assert_same(loaded.model, weights(model))


def random_bits(dtype, count, seed=0):
    shape, generator = (count * dtype.itemsize,), torch.Generator().manual_seed(seed)
    high = 2 if dtype == torch.bool else 256
    return torch.randint(high, shape, dtype=torch.uint8, generator=generator).view(dtype)


def test_every_dtype_and_empty_shape_goes_through(folder, tmp_path):
    tensors = {
        name: random_bits(getattr(torch, name), 6).view(2, 3) for name in _dtypes.STORED_NAME
    }
    tensors |= {"scalar": torch.tensor(7.0), "none": torch.zeros(0, 4)}
    tensors["long"] = random_bits(torch.float4_e2m1fn_x2, (2 << 20) + 3)
    save_file(tensors, tmp_path / "all.safetensors")
    run("import", tmp_path / "all.safetensors", folder / "a")
    run("export", folder / "a", tmp_path / "out")
    assert_same(tensors_in(tmp_path / "out"), tensors)
    assert not differences(folder / "a", tmp_path / "out")


@pytest.mark.parametrize("name", FLOATS)
def test_a_cast_is_pytorchs_bit_for_bit(name, ckpt, tmp_path):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16)
    # Each lies halfway between two values of 16 bits, or just beside that.
    steps = (every.int() << 16)[:, None] + torch.tensor([0x1000, 0x7FFF, 0x8000, 0x8001]).int()
    singles = torch.cat([steps.view(torch.float32).flatten(), random_bits(torch.float32, 1 << 16)])
    tensors = {
        "f16": every.view(torch.float16),
        "bf16": every.view(torch.bfloat16).clone(),
        "f32": singles,
        "f64": singles.double() * (1 + 2**-40),
    }
    others = {"int": numbered(3, dtype=torch.int64), "fp8": numbered(3, dtype=torch.float8_e5m2)}
    run("export", ckpt.save("a", tensors | others).path, tmp_path / "out", "--dtype", name)
    exported = tensors_in(tmp_path / "out")
    assert_same({key: exported[key] for key in others}, others)
    for key, tensor in tensors.items():
        # The bits of a NaN depend on which of PyTorch's kernels the processor gets.
        expected, is_number = tensor.to(FLOATS[name]), ~tensor.isnan()
        assert_same(exported[key].isnan(), ~is_number)
        assert_same(exported[key][is_number], expected[is_number], key)


def test_an_export_has_the_parts_the_files_and_the_copies_but_no_state(ckpt, folder, tmp_path):
    model, agent = tiny("gpt2"), training.build("parameter", 0)
    extra, files = {"moment": torch.ones(2)}, {"notes/a.txt": "kept"}
    path = ckpt.save("a", model, parts={"agent": agent}, extra=extra, files=files).path
    (out := tmp_path / "made before").mkdir()
    run("export", path, out, "--dtype=bf16")
    assert sorted(os.listdir(out)) == [
        "agent", "config.json", "generation_config.json", "model.safetensors", "notes",
    ]  # fmt: skip
    assert "lm_head.weight" not in tensors_in(out)
    assert_same(weights(from_pretrained(type(model), out)), weights(model.bfloat16()))
    assert_same(weights(type(agent).from_pretrained(out / "agent")), weights(agent.bfloat16()))
    run("import", out, folder / "b")
    assert ckpt.latest().parts == ["agent"] and ckpt.read_file("b", "notes/a.txt") == b"kept"
    run("export", folder / "b", tmp_path / "again")
    assert contents(tmp_path / "again") == contents(out)


def test_aliases_are_copied_on_request(ckpt, tmp_path):
    model = Tied()
    path = ckpt.save("a", model).path
    for aliases in ("auto", "copy"):
        run("export", path, tmp_path / aliases, "--aliases", aliases)
        assert not differences(path, tmp_path / aliases)
    assert_same(tensors_in(tmp_path / "copy"), weights(model))
    assert "head.weight" not in tensors_in(tmp_path / "auto")


def test_a_failed_export_leaves_nothing_and_replaces_nothing(ckpt, folder, tmp_path):
    file = Path(ckpt.save("a", {"w": numbered(100)}).path, "model.safetensors")
    assert "exists" in refused("export", folder / "a", folder)
    assert "--dtype" in refused("export", folder / "a", tmp_path / "out", "--dtype=int8", code=2)
    file.write_bytes(file.read_bytes()[:-1] + b"\1")
    assert "'w'" in refused("export", folder / "a", tmp_path / "out")
    assert os.listdir(tmp_path) == ["run"]


def test_diff_says_which_tensors_differ_and_by_how_much(ckpt, folder):
    long = torch.zeros((4 << 20) + 2, dtype=torch.int8)
    first = {"same": numbered(2), "long": long, "zero": torch.zeros(1), "nan": numbered(2)}
    first |= {"shape": numbered(2, 3), "dtype": numbered(3), "gone\x1b": numbered(1)}
    second = first | {"long": long.clone(), "zero": -torch.zeros(1), "nan": numbered(2) * torch.nan}
    second |= {"shape": numbered(3, 2), "dtype": numbered(3).half()}
    second["new"], second["long"][[0, -1]] = second.pop("gone\x1b"), torch.tensor([3, -5]).char()
    ckpt.save("a", first, extra={"moment": torch.ones(4)})
    ckpt.save("b", second, extra={"moment": torch.ones(4) + 0.5})
    found = differences(folder / "a", folder / "latest")
    assert {name: (one["differing"], one["largest"]) for name, one in found.items()} == {
        "long": (2, 5), "zero": (1, 0), "nan": (2, "NaN"), "shape": (0, None), "dtype": (0, 0),
        "gone\x1b": (0, None), "new": (0, None), "extra/moment": (4, 0.5),
    }  # fmt: skip
    assert found["long"]["mean"] == 8 / len(long) and found["new"]["a"] is None
    assert found["dtype"]["b"] == {"dtype": "F16", "shape": [3]}
    assert run("diff", folder / "a", folder / "a").stdout == "tensors: 0 different, 8 the same\n"
    assert "there is no checkpoint" in refused("diff", folder / "a", folder / "c")


def test_diff_reads_the_values_of_every_dtype_as_pytorch_does(ckpt, folder):
    names = [name for name in _dtypes.STORED_NAME if name != _dtypes.PACKED_PAIRS]
    first = {name: random_bits(getattr(torch, name), 2000) for name in names}
    wide = {n: t.to(torch.complex64 if t.is_complex() else torch.float64) for n, t in first.items()}
    ckpt.save("a", first)
    ckpt.save("b", wide)
    found = differences(folder / "a", folder / "b")
    assert set(names) - set(found) == {"complex64", "float64"}
    # A double cannot hold these.
    assert {name for name, one in found.items() if one["differing"]} == {"int64", "uint64"}


def test_a_terminal_is_shown_progress(source, folder, tmp_path):
    run("import", source, folder / "a")
    assert "] 0 B of " in on_terminal("tiepoint", "export", folder / "a", tmp_path / "out")
    assert "] 0 B of " in on_terminal("tiepoint", "diff", folder / "a", source)
