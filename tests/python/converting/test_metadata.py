"""The `__metadata__` of safetensors headers, as the safetensors library reads it."""

import json
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file, save_model

import tiepoint
from models import Tied
from programs import differences, refused, run
from ranks import command

NOTES = {"format": "pt", "config": json.dumps({"alpha": 16}, indent=2), "é\0": '"\\', "": ""}


def write(path, metadata, *names):
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({name: torch.ones(9) for name in names or "ab"}, path, metadata)
    return path


def headers(folder):
    files = sorted(Path(folder).glob("*.safetensors"))
    return [safe_open(file, "pt").metadata() for file in files]


def test_it_travels_into_every_file_of_its_own_model(folder, served, tmp_path):
    source, out = tmp_path / "in", tmp_path / "out"
    write(source / "model.safetensors", NOTES)
    write(source / "vae/diffusion_pytorch_model.safetensors", {"format": "mlx"})
    write(source / "plain/model.safetensors", None)
    run("import", source, folder / "a", "--max-file-size=1")
    run("cp", folder / "a", f"{served}/a")
    run("export", f"{served}/a", out, "--dtype=bf16", "--max-file-size=1")
    for place in (folder / "a", out):
        assert headers(place) == [NOTES] * 2
        assert headers(place / "vae") == [{"format": "mlx"}] * 2
        assert headers(place / "plain") == [{"format": "pt"}] * 2
    assert not differences(source, f"{served}/a")
    assert json.loads(run("show", "--json", folder / "a").stdout)["metadata"]["vae"] == {
        "format": "mlx"
    }
    assert "alpha" in run("show", folder / "a").stdout


def test_it_travels_with_a_subfolder_beside_pickled_weights(folder, tmp_path):
    write(tmp_path / "in/head/model.safetensors", NOTES)
    torch.save({"w": torch.ones(2)}, tmp_path / "in/pytorch_model.bin")
    tiepoint.import_torch(tmp_path / "in", folder / "a")
    assert headers(folder / "a/head") == [NOTES]


def test_diff_shows_where_a_long_value_differs(tmp_path):
    paths = [
        write(tmp_path / f"{n}.safetensors", {"lora": "x" * 200 + f" alpha={n}"}) for n in (4, 16)
    ]
    shown = command("tiepoint", "diff", *paths, check=False).stdout
    assert "alpha=4" in shown and "alpha=16" in shown


def test_diff_compares_it(folder, tmp_path):
    first = write(tmp_path / "first.safetensors", {"alpha": "16", "same": "1", "only": "x"})
    second = write(tmp_path / "second.safetensors", {"alpha": "2", "same": "1", "format": "pt"})
    run("import", first, folder / "first")
    run("import", second, folder / "second")
    for pair in [
        (first, second),
        (folder / "first", second),
        (folder / "first", folder / "second"),
    ]:
        result = command("tiepoint", "diff", "--json", *pair, check=False)
        assert result.returncode == 1
        assert json.loads(result.stdout)["metadata"] == [
            {"part": "", "key": "alpha", "a": "16", "b": "2"},
            {"part": "", "key": "only", "a": "x", "b": None},
        ]
    assert "metadata: 2 different" in command("tiepoint", "diff", first, second, check=False).stdout
    run("diff", first, second, "--only=a")


def test_shards_that_disagree_lose_no_value(folder, tmp_path):
    names = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    write(tmp_path / "in" / names[0], {"hash": "1", "same": "s"}, "a")
    write(tmp_path / "in" / names[1], {"hash": "2", "same": "s", "late": "l"}, "b")
    run("import", tmp_path / "in", folder / "a")
    joined = {"format": "pt", "hash": "1", f"hash ({names[1]})": "2", "same": "s", "late": "l"}
    assert headers(folder / "a") == [joined]
    assert not differences(tmp_path / "in", folder / "a")


def test_the_aliases_that_save_model_notes_outlast_an_export(ckpt, folder, tmp_path):
    save_model(Tied(), source := tmp_path / "in.safetensors")
    run("import", source, folder / "a")
    for options in (["--aliases=auto"], ["--aliases=copy", "--max-file-size=1"]):
        run("export", folder / "a", out := tmp_path / options[0].strip("-"), *options)
        run("import", out, folder / "b", "--overwrite")
        assert {"embed.weight", "head.weight"} <= tiepoint.open(folder).load("b").model.keys()
        assert not differences(source, out)
    assert not differences(source, ckpt.save("saved", Tied()).path)


@pytest.mark.parametrize(
    ("size", "options", "cause"),
    [(17 << 20, [], "past the limit of"), (15 << 20, ["--max-file-size=1"], "20 headers")],
)
def test_too_much_of_it_is_refused(folder, tmp_path, size, options, cause):
    source = write(tmp_path / "in.safetensors", {"k": "x" * size}, *map(str, range(20)))
    assert cause in refused("import", source, folder / "a", *options)
    assert not folder.exists()
