import os
import stat

import numpy as np
import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file

import tiepoint
from models import Tied, tiny, tokens
from programs import on_terminal, peak_memory, refused, run
from runs import names
from trained import as_json, assert_equal, assert_is_mean, train_run


def save_each(folder, models, **options):
    with tiepoint.Checkpointer(folder) as ckpt:
        return [ckpt.save(f"c{i}", one, step=i, **options).path for i, one in enumerate(models)]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_it_is_the_float64_mean_however_the_files_are_cut(folder, dtype):
    torch.manual_seed(0)
    shapes = {"large": (2_500_001,), "odd": (333, 7), "scalar": (), "empty": (0, 3), "z": (70_000,)}
    models = [
        {
            name: (torch.randn(shape) * 10.0 ** torch.randint(-7, 4, shape)).to(dtype)
            for name, shape in shapes.items()
        }
        for _ in range(3)
    ]
    with tiepoint.Checkpointer(folder) as ckpt:
        for step, (model, size) in enumerate(zip(models, [1000, 10**9, 200_000], strict=True)):
            ckpt.save(f"c{step}", model, step=step, max_file_size=size)
    info = tiepoint.average(folder, folder / "mean", last=3)
    assert_is_mean(tiepoint.open(folder).load(info).model, models)


def test_extreme_values_neither_overflow_nor_cancel(folder):
    largest = torch.finfo(torch.float64).max
    columns = {
        "half": (torch.float16, [[60000, 1e-7, 1], [60000, 1e-7, "inf"], [60000, 1e-7, 1]]),
        "brain": (torch.bfloat16, [[3e38, 1e9], [3e38, 3], [3e38, -1e9]]),
        "double": (torch.float64, [[largest, 1], [largest, 2], [largest, 3]]),
        "complex": (torch.complex64, [[1j], [2 + 1j], [1 + 4j]]),
    }
    models = [
        {
            name: torch.tensor([torch.inf if v == "inf" else v for v in rows[i]], dtype=dtype)
            for name, (dtype, rows) in columns.items()
        }
        for i in range(3)
    ]
    with pytest.warns(tiepoint.CheckpointWarning, match="infinity"):
        paths = save_each(folder, models)
    mean = tiepoint.open(folder).load(tiepoint.average(paths, folder / "mean")).model
    assert_equal(mean["half"], torch.tensor([60000, 1e-7, torch.inf], dtype=torch.float16))
    assert_equal(mean["brain"], torch.tensor([3e38, 1], dtype=torch.bfloat16))
    assert mean["double"].tolist() == [largest, 2]
    assert mean["complex"].tolist() == [1 + 2j]


@pytest.mark.parametrize("family", ["gpt2", "t5", "mixtral"])
def test_it_keeps_its_ties_and_names_and_opens_in_from_pretrained(folder, family):
    weights = train_run(folder, model=tiny(family)) if family != "t5" else None
    if weights is None:
        weights = {seed: tiny(family, seed).state_dict() for seed in range(3)}
        save_each(folder, [tiny(family, seed) for seed in range(3)])
    latest = tiepoint.open(folder).latest()
    info = tiepoint.average(folder, folder / "mean", last=3)
    assert (info.ties, info.step, len(info.averaged)) == (latest.ties, latest.step, 3)
    assert (
        load_file(f"{info.path}/model.safetensors").keys()
        == load_file(f"{latest.path}/model.safetensors").keys()
    )
    served = type(tiny(family)).from_pretrained(info.path)
    assert_is_mean(served.state_dict(), list(weights.values()))
    assert_is_mean(
        tiepoint.open(folder).load("mean", tiny(family, 9)).model, list(weights.values())
    )
    assert (served.lm_head.weight is served.get_input_embeddings().weight) == (family != "mixtral")
    run("verify", info.path)


def test_an_average_of_adapters_opens_in_peft(folder):
    config = LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    model = get_peft_model(tiny("llama"), config)
    weights = train_run(folder, model=model)
    served = PeftModel.from_pretrained(
        tiny("llama"), tiepoint.average(folder, folder / "mean", last=3).path
    )
    assert_is_mean(served.state_dict(), list(weights.values()))
    assert served(tokens(0)).logits.isfinite().all()


def test_parts_and_what_a_function_leaves_unpublished_are_averaged_too(folder):
    def without_unused(state):
        return {
            name: one.T if name == "up.weight" else one
            for name, one in state.items()
            if name != "unused"
        }

    with tiepoint.Checkpointer(folder) as ckpt:
        for seed in range(2):
            ckpt.save(f"c{seed}", Tied(seed), parts={"ema": Tied(seed + 5)}, names=without_unused)
    tiepoint.average(folder, folder / "mean", last=2)
    loaded = tiepoint.open(folder).load("mean", Tied(9), parts={"ema": None})
    assert_is_mean(loaded.model, [Tied(0).state_dict(), Tied(1).state_dict()])
    assert_is_mean(loaded.parts["ema"], [Tied(5).state_dict(), Tied(6).state_dict()])


def test_a_stripped_cast_and_a_cast_without_originals_can_be_averaged(folder):
    weights = train_run(folder, saving={"dtype": torch.bfloat16})
    tiepoint.strip(folder / "step-1")
    info = tiepoint.average(folder, folder / "mean", last=3)
    assert_is_mean(tiepoint.open(folder).load(info, Tied(9)).model, list(weights.values()))
    (bare,) = save_each(folder, [Tied()], dtype=torch.bfloat16)
    mixed = tiepoint.average([bare, folder / "step-1"], folder / "mixed")
    assert tiepoint.open(folder).load(mixed).model["gain"].dtype == torch.bfloat16


def test_it_is_not_on_the_line_of_its_run(target):
    train_run(target)
    tiepoint.average(target, f"{target}/mean", last=2)
    reader = tiepoint.open(target)
    assert reader.latest().name == "step-3"
    assert reader.list()[0].averaged == ["step-2", "step-3"]
    assert "average" in run("ls", target).stdout
    assert next(reader.follow()).name == "step-1"
    assert tiepoint.average(target, f"{target}/mean", last=2, overwrite=True).averaged == [
        "step-2",
        "step-3",
    ]
    with pytest.raises(tiepoint.ExistsError):
        tiepoint.average(target, f"{target}/step-3", last=2)
    with pytest.raises(tiepoint.ExistsError, match="is not an average"):
        tiepoint.average(target, f"{target}/step-3", last=2, overwrite=True)
    with pytest.raises(tiepoint.UsageError, match="is an average"):
        reader.rollback("mean")
    with tiepoint.Checkpointer(target, keep_last=1, keep_state=1) as ckpt:
        ckpt.save("step-4", Tied(), extra={"moments": torch.ones(100_000)})
    assert names(target) == ["mean", "step-4"]


def test_it_is_the_latest_only_in_a_run_of_averages(folder, tmp_path):
    train_run(folder)
    tiepoint.average(folder, tmp_path / "averages" / "a", last=2)
    assert tiepoint.open(tmp_path / "averages").latest().name == "a"
    assert tiepoint.open(tmp_path / "averages").latest(with_state=True) is None
    tiepoint.copy(folder / "step-3", tmp_path / "backup")
    tiepoint.average(folder, tmp_path / "backup" / "mean", last=2)
    assert tiepoint.open(tmp_path / "backup").latest().name == "step-3"


def test_last_passes_over_what_has_diverged_or_is_abandoned(folder):
    save_each(folder, [{"w": torch.tensor([value])} for value in (1.0, 3.0, 50.0)])
    with tiepoint.Checkpointer(folder) as ckpt:
        ckpt.rollback("c1")
        ckpt.save("nan", {"w": torch.tensor([torch.nan])})
    assert tiepoint.average(folder, folder / "mean", last=2).averaged == ["c0", "c1"]
    assert "it has 2 sound ones" in refused("average", folder, "--last=3", "--to", folder / "x")


def test_last_counts_two_saves_of_one_step_once(folder):
    train_run(folder)
    with tiepoint.Checkpointer(folder) as ckpt:
        ckpt.save("last", Tied(), step=3)
    assert tiepoint.average(folder, folder / "mean", last=2).averaged == ["step-2", "last"]


def test_counters_and_extra_state_are_those_of_the_highest_step(folder):
    class Counting(torch.nn.BatchNorm1d):
        note = None

        def get_extra_state(self):
            return {"note": self.note}

        def set_extra_state(self, state):
            self.note = state["note"]

    models = [Counting(2) for _ in range(2)]
    for number, model in enumerate(models):
        model.note = f"note {number}"
        model.num_batches_tracked += 10 * number
        model.running_mean += number
    paths = save_each(folder, models)
    with pytest.warns(tiepoint.CheckpointWarning, match="'num_batches_tracked' from 'c1'"):
        tiepoint.average(paths[::-1], folder / "mean")
    tiepoint.open(folder).load("mean", model := Counting(2))
    assert (model.note, model.num_batches_tracked, model.running_mean[0]) == ("note 1", 10, 0.5)


def pair(**changes):
    shared = torch.ones(2, 3)
    return {"a": shared, "b": shared, "q": torch.ones(2, 2, dtype=torch.int8)} | changes


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (
            pair(c=torch.ones(1), d=torch.ones(1)),
            r"'c' is absent in '.*c0' and F32 \[1\] in '.*c1'",
        ),
        ({"a": torch.ones(2, 3)}, "'a' is tied to 'b' in '.*c0' and not tied in"),
        (pair(q=torch.ones(4, dtype=torch.int8)), r"'q' is I8 \[2, 2\] in '.*c0' and I8 \[4\] in"),
        (pair(q=torch.ones(2, 2)), r"'q' is I8 \[2, 2\] in '.*c0' and F32"),
        (pair(b=torch.ones(2, 3)), "'a' is tied to 'b' in '.*c0' and not tied in '.*c1'"),
        (pair(q=torch.zeros(2, 2, dtype=torch.int8)), "'q' is I8 .* quantized"),
    ],
)
def test_the_first_difference_is_named_and_nothing_is_made(folder, tmp_path, other, message):
    with pytest.raises(tiepoint.LayoutError, match=message):
        tiepoint.average(save_each(folder, [pair(), other]), tmp_path / "new" / "mean")
    assert not (tmp_path / "new").exists()


def test_a_damaged_source_makes_no_average(folder):
    paths = save_each(folder, [{"w": np.full(99_999, value, np.float32)} for value in range(2)])
    with open(f"{paths[0]}/model.safetensors", "r+b") as file:
        file.seek(300_000)
        file.write(b"x")
    assert "'model.safetensors' fails its checksum" in refused(
        "average", *paths, "--to", folder / "m"
    )
    assert names(folder) == ["c0", "c1"]


def test_the_command_names_what_is_wrong_with_its_words(folder):
    first, _ = save_each(folder, [pair(), pair()])
    to = f"--to={folder}/mean"
    assert "as in --last 5" in refused("average", folder, to, code=2)
    assert "--last needs one run" in refused("average", first, "--last=2", to, code=2)
    assert "is given twice" in refused("average", first, first, to, code=2)
    assert "from 1 to 100 checkpoints" in refused("average", *[first] * 101, to, code=2)
    assert as_json("average", folder, "--last=2", to) == {"averaged": f"{folder}/mean"}


def test_it_is_as_private_as_its_most_private_source(folder):
    paths = save_each(folder, [pair(), pair()])
    os.chmod(paths[0], 0o700)
    info = tiepoint.average(paths, folder / "mean")
    assert stat.S_IMODE(os.stat(f"{info.path}/model.safetensors").st_mode) == 0o600


def test_it_says_which_added_files_it_leaves_out(folder):
    paths = save_each(folder, [tiny("gpt2", seed) for seed in range(2)])
    (folder / "c1" / "tokenizer.json").write_text("{}")
    with pytest.warns(tiepoint.CheckpointWarning, match="left out 'tokenizer.json'"):
        info = tiepoint.average(paths, folder / "mean")
    assert transformers.AutoConfig.from_pretrained(info.path).model_type == "gpt2"


def test_its_memory_and_that_of_stats_do_not_grow_with_the_model(tmp_path):
    peaks = []
    for tensors in (4, 40):
        folder = tmp_path / str(tensors)
        models = (
            {f"w{i}": np.full(5 << 20, step, np.float32) for i in range(tensors)}
            for step in range(2)
        )
        save_each(folder, models)
        averaging = peak_memory("tiepoint", "average", folder, "--last=2", "--to", folder / "mean")
        peaks.append((averaging, peak_memory("tiepoint", "stats", folder / "c1")))
    assert max(large - small for small, large in zip(*peaks, strict=True)) < 40 << 20, peaks
    assert " of " in on_terminal(
        "tiepoint", "average", folder, "--last=2", "--to", folder / "again"
    )
    assert " of " in on_terminal("tiepoint", "stats", folder)
