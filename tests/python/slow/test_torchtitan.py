"""torchtitan's own trainer, with our manager in its recipe."""

import json
import shutil
import signal

import pytest
import torch
import transformers

import tiepoint
import titan_jobs
from checks import assert_same, on_disk
from manual import FRAMEWORKS, blocks
from ranks import in_processes

STEPS = 6
FULL = {"last_save_model_only": False}


@pytest.fixture
def job(tmp_path):
    """Runs one, in the output folder of that name, and gives rank 0's result."""

    def run(name, ranks=1, parallelism=None, kind="dense", ends=(), steps=STEPS, **checkpointing):
        if not (assets := tmp_path / kind).exists():
            titan_jobs.write_assets(assets, kind)
        arguments = assets, tmp_path / name, steps, parallelism or {}, checkpointing, *ends
        found = in_processes(ranks, titan_jobs.train, *arguments)
        # A pipeline's stages have different names.
        return found[0] | {
            key: {n: t for one in found for n, t in one[key].items()}
            for key in ("loaded", "weights")
        }

    return run


def names_in(folder):
    return [info.name for info in tiepoint.open(folder / "checkpoint").list()]


@pytest.mark.parametrize("kind", ["dense", "experts"])
def test_four_ranks_write_what_from_pretrained_opens_and_resume_exactly(job, tmp_path, kind):
    layout = {"tensor_parallel_degree": 2, "expert_parallel_degree": 2 if kind == "experts" else 1}
    options = {"ranks": 4, "parallelism": layout, "kind": kind, "interval": 2, **FULL}
    unbroken = job("unbroken", **options)
    broken = job("run", ends=[4], async_mode="async", **options)
    shutil.copytree(tmp_path / "run", tmp_path / "three")
    resumed = job("run", **options)
    assert resumed["steps"] == [5, 6]
    assert_same(resumed["weights"], unbroken["weights"])

    three = job("three", 3, kind=kind, exclude_from_loading=["dataloader"])
    assert three["steps"] == [5, 6]
    assert_same(three["loaded"], broken["weights"])

    path, tokens = tmp_path / "run/checkpoint/step-4", torch.arange(2, 2 + titan_jobs.LENGTH)
    served, report = transformers.AutoModelForCausalLM.from_pretrained(
        path, output_loading_info=True
    )
    assert not any(report.values()) and served.dtype == torch.float32
    assert transformers.AutoTokenizer.from_pretrained(path).tokenize("w1 w2") == ["w1", "w2"]
    (expected,) = in_processes(1, titan_jobs.logits_of, tmp_path / kind, broken["weights"], tokens)
    torch.testing.assert_close(served(tokens[None]).logits[0], expected, rtol=1e-4, atol=1e-5)


def test_a_pipeline_resumes_without_one(job, tmp_path):
    layout = {"pipeline_parallel_degree": 2, "pipeline_parallel_schedule": "GPipe"}
    staged = job("run", 2, layout, ends=[2], interval=2)
    transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run/checkpoint/step-2")
    assert_same(job("run")["loaded"], staged["weights"])


def test_the_options_for_saving_keep_their_meaning(job, tmp_path):
    options = {"interval": 2, "keep_latest_k": 2, "enable_first_step_checkpoint": True}
    options |= {"purge_exempt": titan_jobs.Function.Config(fn=(1).__eq__), "steps": 9}
    trained = job("run", export_dtype="bfloat16", async_mode="async_with_pinned_mem", **options)
    assert names_in(tmp_path / "run") == ["step-1", "step-8", "step-9"]
    run = tiepoint.open(tmp_path / "run/checkpoint")
    assert run.latest(with_state=True).name == "step-8"
    assert_same(run.load().model, {n: t.bfloat16() for n, t in trained["weights"].items()})
    assert json.loads(run.read_file("step-9", "config.json"))["dtype"] == "bfloat16"

    with pytest.raises(AssertionError, match="'step-9' holds only the model.* from 'step-8'"):
        job("run", steps=9)
    assert job("run", load_only=True, load_step=8, steps=9)["steps"] == [9]
    assert run.latest().name == "step-9" and len(run.list()) == 3


def test_training_starts_from_a_seed_checkpoint_as_it_was_made(job, tmp_path):
    options = {"options": {"dtype": "bfloat16"}}
    assets = titan_jobs.write_assets(tmp_path / "dense", "dense")
    (seed,) = in_processes(1, titan_jobs.save_seed, assets, tmp_path / "run", options)
    trained = job("run", 2, steps=1, **options)
    assert trained["steps"] == [1]
    assert_same(trained["loaded"], seed)
    assert tiepoint.open(tmp_path / "run/checkpoint").load().model["norm.weight"].itemsize == 2


def test_an_earlier_step_takes_the_run_back(job, tmp_path):
    first = job("run", interval=2, **FULL)
    with pytest.raises(AssertionError, match="rolled.* back|rolls .* back"):
        job("run", interval=3, load_step=2, ends=[3], **FULL)
    assert tiepoint.open(tmp_path / "run/checkpoint").latest().name == "step-3"
    again = job("run", interval=2, **FULL)
    assert again["steps"] == [4, 5, 6]
    assert_same(again["weights"], first["weights"])


def test_a_failure_costs_no_step_and_a_notice_saves_one(job, served):
    options = {"rescue": True, "dtype": "bfloat16", "stop_on": signal.SIGUSR1}
    layout = {"ranks": 2, "options": options, "folder": served}
    assert job("run", ends=[2], **layout)["steps"] == [1, 2]
    stopped = job("run", ends=[3, "notice"], **layout)
    assert stopped["ended by"] == "Stopped" and stopped["steps"][0] == 3
    assert_same(job("run", **layout)["weights"], job("unbroken", 2)["weights"])
    assert {t.dtype for t in on_disk(tiepoint.open(served).latest()).values()} == {torch.bfloat16}


def test_a_first_load_takes_hugging_faces_weights_or_a_checkpoint(job, tmp_path):
    torch.manual_seed(0)
    published = transformers.LlamaForCausalLM(titan_jobs.CONFIGS["dense"])
    published.save_pretrained(tmp_path / "hub")
    options = {"initial_load_in_hf": True, "initial_load_path": str(tmp_path / "hub"), **FULL}
    first = job("first", 2, steps=1, **options)
    tokens = torch.arange(2, 2 + titan_jobs.LENGTH)
    (found,) = in_processes(1, titan_jobs.logits_of, tmp_path / "dense", first["loaded"], tokens)
    torch.testing.assert_close(found, published(tokens[None]).logits[0], rtol=1e-4, atol=1e-5)
    # A restart goes on from its own run.
    assert_same(job("first", 2, steps=2, **options)["loaded"], first["weights"])

    path = str(tmp_path / "first/checkpoint/step-1")
    model_only = job("second", initial_load_path=path, steps=1)
    assert model_only["steps"] == [1]
    assert_same(model_only["loaded"], first["weights"])
    assert job("third", 2, initial_load_path=path, initial_load_model_only=False)["steps"][0] == 2


def test_a_job_of_the_stock_managers_goes_on(job, tmp_path):
    unbroken = job("unbroken", manager=titan_jobs.StockManager)
    job("run", manager=titan_jobs.StockManager, interval=2, ends=[4])
    # As if it had been killed in that save.
    (tmp_path / "run/checkpoint/step-4/.metadata").unlink()
    assert job("run", interval=2, ends=[4])["steps"] == [3, 4]
    assert not list((tmp_path / "run/checkpoint/step-4").glob("*.distcp"))
    resumed = job("run", interval=2)
    assert resumed["steps"] == [5, 6]
    assert_same(resumed["weights"], unbroken["weights"])


def test_an_average_of_the_weights_resumes(job, tmp_path):
    options = {"ranks": 2, "interval": 2, "ema": True, **FULL}
    job("unbroken", **options)
    job("run", ends=[2], **options)
    job("run", **options)
    found, expected = (
        tiepoint.open(tmp_path / n / "checkpoint").load(extra={"ema": None}).extra["ema"]
        for n in ("run", "unbroken")
    )
    assert any(isinstance(value, torch.Tensor) for value in expected.values())
    assert_same(found, expected)


def test_the_manuals_line_chooses_the_manager(tmp_path):
    config = titan_jobs.recipe(titan_jobs.write_assets(tmp_path, "dense"), tmp_path, 1, {})
    config.checkpointer = None
    for block in blocks(FRAMEWORKS, "torchtitan"):
        exec(block, {"config": config})
    assert config.checkpointer._owner is tiepoint.torchtitan.CheckpointManager
