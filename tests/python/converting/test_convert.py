"""tiepoint import, export and diff, against what safetensors, transformers and PyTorch do."""

import json
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

import tiepoint
import training
from checks import assert_same, numbered, rounded, weights
from models import FAMILIES, Tied, from_pretrained, tiny
from programs import IN_PYTHON, NATIVE, differences, on_terminal, refused, run
from ranks import command, in_processes
from tiepoint._adapters.torch.stand_ins import StandIn
from tiepoint._core import dtypes as _dtypes
from tiepoint._core.model import Model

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


def test_cut_and_transposed_tensors_are_read_into_place(ckpt):
    stored = {"a": numbered(4, 6), "b": -numbered(4, 6)}

    def made(a, b):
        return torch.chunk(torch.transpose(torch.stack([a, b], 1), 0, 2), 2, dim=0)[1]

    class Converting(Model):
        def converted(self, shapes):
            return {"w": made(*(StandIn.of(n, ("float32", shapes[n])) for n in stored)).traced}

    expected, local = made(*stored.values()), torch.zeros(17)
    ckpt.save("a", stored)
    ckpt.load("a", Converting({"w": tiepoint.Shard.flat(local, expected.shape, 5)}))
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


def write_files(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def save_weights(kind, source, tensors):
    source.mkdir()
    if kind == "safetensors":
        save_file(tensors, source / "model.safetensors")
    elif kind == "bin":
        torch.save(tensors, source / "pytorch_model.bin")
    else:
        dcp.save({"model": tensors}, checkpoint_id=source, no_dist=True)
    return source


KEPT = ["bpe.codes", "1_Pooling/config.json", "2_Dense/pytorch_model.bin", "model_state_notes.md"]
KEPT += ["a/b/model.safetensors"]
LEFT_OUT = {
    ".env": "hidden", "big.json": "larger than 64 MiB", "checkpoint-5": "a checkpoint of its own",
    "flax_model.msgpack": "other weights", "lora/adapter_model.bin": "other weights",
    "logs/3": "256 MiB in all", "logs/up": "a link to a folder that holds it", "pipe": "a pipe",
    "state": "needs that name", "tab\t": "control character",
}  # fmt: skip


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("kind", ["safetensors", "bin", "dcp"])
def test_one_rule_decides_on_a_folders_other_files(kind, ckpt, folder, tmp_path):
    source = save_weights(kind, tmp_path / "source", {"w": numbered(2)})
    others = [".env", "flax_model.msgpack", "lora/adapter_model.bin", "state", "tab\t"]
    others += ["checkpoint-5/a.json", ".gitattributes", ".git/HEAD"]
    write_files(source, {name: name.encode() for name in KEPT + others})
    save_file({"a": numbered(2, 3)}, source / "lora/adapter_model.safetensors")
    os.mkfifo(source / "pipe")
    sizes = {"big.json": (64 << 20) + 1}
    if kind == "bin":
        sizes |= {f"logs/{number}": 64 << 20 for number in range(4)}
    write_files(source, dict.fromkeys([*sizes, "logs/empty"], b""))
    for name, size in sizes.items():
        os.truncate(source / name, size)
    (source / "logs/up").symlink_to("..")

    lines = run("import", source, folder / "a", program=IN_PYTHON).stderr.splitlines()
    expected = {n: cause for n, cause in LEFT_OUT.items() if n != "logs/3" or n in sizes}
    for line, name in zip(lines, sorted(expected), strict=True):
        assert line.startswith(f"tiepoint: left out '{name.strip()}") and expected[name] in line
    assert [ckpt.read_file("a", name).decode() for name in KEPT] == KEPT
    assert_same(load_file(folder / "a/lora/adapter_model.safetensors"), {"a": numbered(2, 3)})
    if kind == "dcp":
        with pytest.warns(tiepoint.CheckpointWarning) as warned:
            tiepoint.import_torch(source, folder / "b")
        assert [f"tiepoint: {one.message}".rpartition(" (")[0] for one in warned] == lines


def test_further_weights_beside_the_model_come_along_and_its_variants_do_not(folder, tmp_path):
    source = save_weights("safetensors", tmp_path / "source", {"w": numbered(2)})
    further = {"value_head.safetensors", "adapter_model.safetensors"}
    for name in (*further, "model.fp16.safetensors", "consolidated.safetensors"):
        save_file({"other": numbered(3)}, source / name)
    assert run("import", source, folder / "a").stderr.count("other weights") == 2
    run("export", folder / "a", tmp_path / "out")
    assert set(os.listdir(tmp_path / "out")) == {"model.safetensors", *further}
    assert_same(load_file(tmp_path / "out/value_head.safetensors"), {"other": numbered(3)})


def test_an_index_may_hold_whatever_python_writes(source, published, folder):
    index = json.loads((source / INDEX).read_text())
    index["metadata"] = {"a": [float("nan"), -float("inf"), 10**400], "b": "\udce9 \U0001f600"}
    (source / INDEX).write_text(json.dumps(index))
    run("import", source, folder / "a")
    assert not differences(published, folder / "a")


@pytest.mark.parametrize(
    "name", [INDEX, "pytorch_model.bin.index.json", "model.safetensors", "pytorch_model.bin"]
)
def test_an_import_of_nothing_is_refused(name, folder, tmp_path):
    write_files(source := tmp_path / "source", {name: b'{"weight_map": {}}', "config.json": b"{}"})
    if not name.endswith(".json"):
        (torch.save if name.endswith(".bin") else save_file)({}, source / name)
    for given in (source, source / name):
        assert "no tensors" in refused("import", given, folder / "a", program=IN_PYTHON)
    assert not folder.exists()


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
        expected, is_number = rounded(tensor, FLOATS[name]), ~tensor.isnan()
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


# Each @ is a dtype that must change.
CONFIG = r"""{"limit": [0.0, Infinity, -Infinity, NaN, 1e999, 0.1000000000000000055511, 1E-5],
    "seed" : HUGE, "note": "é \udce9 \ud83d\ude00 \"dtype\": \"float32\" NaN \\", "torch_dtype":@,
  "text_config": {"dtype": @, "inner": [{"dtype" : @, "model_type": "x"}]},
  "vision_config": {"model_type": "y", "dtype": null}, "cache": {"dtype": "float32"},
  "quantization_config": {"torch_dtype": "float32"}, "d\u0074ype": @ }
""".replace("HUGE", "9" * 400).replace("\n", "\r\n")


def exported_config(ckpt, out, config):
    path = ckpt.save(out.name, {"w": numbered(2)}, files={"config.json": config}).path
    run("export", path, out, "--dtype=bf16", "--keep-float32=none")
    return (out / "config.json").read_bytes()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_cast_changes_only_the_dtype_in_a_config(encoding, ckpt, tmp_path):
    old, new = (CONFIG.replace("@", name).encode(encoding) for name in ('"float32"', '"bfloat16"'))
    assert json.loads(old)["dtype"] == "float32"
    assert exported_config(ckpt, tmp_path / "out", old) == new


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b"{}", b'{"dtype": "bfloat16"}'),
        (b'{\r\n  "a": NaN\r\n}', b'{\r\n  "a": NaN,\r\n  "dtype": "bfloat16"\r\n}'),
        (b'{"dtype": null}', b'{"dtype": "bfloat16"}'),
        (b'{"dtype": {"text_config": {"dtype": "float16"}}}', b'{"dtype": "bfloat16"}'),
    ],
)
def test_a_config_without_one_dtype_is_given_it(old, new, ckpt, tmp_path):
    assert exported_config(ckpt, tmp_path / "out", old) == new


def test_a_config_that_would_keep_its_dtype_refuses_the_cast(ckpt, tmp_path):
    path = ckpt.save("a", {"w": numbered(2)}, files={"config.json": '{"dtype": "float32",'}).path
    assert "'config.json'" in refused("export", path, tmp_path / "out", "--dtype=bf16")
    assert os.listdir(tmp_path) == ["run"]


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


@pytest.mark.parametrize("fault", ["file size", "closed pipe"])
@pytest.mark.parametrize("work", ["export", "export in Python", "safetensors", "bin"])
def test_a_limit_or_a_closed_pipe_is_an_error_that_leaves_nothing(fault, work, ckpt, tmp_path):
    tensors = {"w": numbered(1 << 18)}
    if work.startswith("export"):
        words = ["export", ckpt.save("a", tensors).path]
    else:
        words = ["import", save_weights(work, tmp_path / "source", tensors)]
    program = IN_PYTHON if work in ("export in Python", "bin") else NATIVE
    words = [*program, *words, tmp_path / "new/folders/a"]
    before = os.listdir(tmp_path)
    if fault == "file size":
        result = command("sh", "-c", 'ulimit -f 100 && exec "$@"', "sh", *words, check=False)
    else:
        reader, writer = os.pipe()
        os.close(reader)
        with open(writer, "wb") as pipe:
            result = subprocess.run(words, stdout=pipe, stderr=subprocess.PIPE, text=True)
    (message,) = result.stderr.splitlines()
    assert result.returncode == 1 and ("too large" in message or "pipe is closed" in message)
    assert os.listdir(tmp_path) == before


def export_with_a_link_in_the_way(path, link, destination):
    """The command's outcome, or None if it was too far on by the time that it had been stopped."""
    (out := link.parent).mkdir()
    with subprocess.Popen(["tiepoint", "export", path, out], stderr=subprocess.PIPE) as process:
        while not os.listdir(out) and process.poll() is None:
            time.sleep(0.001)
        process.send_signal(signal.SIGSTOP)
        try:
            link.symlink_to(destination)
        except FileExistsError:
            return None
        finally:
            process.send_signal(signal.SIGCONT)
        return process.stderr.read(), process.wait()


@pytest.mark.parametrize("name", ["model.safetensors", "notes"])
def test_an_export_keeps_what_appears_in_its_folder_meanwhile(name, ckpt, tmp_path):
    files = {"a/b.txt": "ours", "config.json": "{}", "notes/c.txt": "ours"}
    path = ckpt.save("a", {"w": torch.zeros(1 << 24)}, files=files).path
    write_files(tmp_path, {"theirs/c.txt": b"theirs"})
    for attempt in range(10):
        out = tmp_path / f"out-{attempt}"
        if outcome := export_with_a_link_in_the_way(path, out / name, tmp_path / "theirs"):
            break
    assert outcome, "every export ended before it could be stopped"
    assert b"appeared during the export" in outcome[0]
    assert outcome[1] == 1 and os.listdir(out) == [name]
    assert contents(out / name) == {Path("c.txt"): b"theirs"}


def test_diff_says_which_tensors_differ_and_by_how_much(ckpt, folder):
    long = torch.zeros((4 << 20) + 2, dtype=torch.int8)
    first = {"same": numbered(2), "long": long, "zero": torch.zeros(1), "nan": numbered(2)}
    first |= {"shape": numbered(2, 3), "dtype": numbered(3), "gone\x1b": numbered(1)}
    second = first | {"long": long.clone(), "zero": -torch.zeros(1), "nan": numbered(2) * torch.nan}
    second |= {"shape": numbered(3, 2), "dtype": numbered(3).half()}
    second["new"], second["long"][[0, -1]] = second.pop("gone\x1b"), torch.tensor([3, -5]).char()
    ckpt.save("a", first, extra={"moment": torch.ones(4)})
    ckpt.save("b", second, extra={"moment": torch.ones(4) + 0.5})
    found = differences(folder / "a", folder / "b")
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
