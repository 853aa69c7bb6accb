"""What the Trainer removes from its folder, and which checkpoint there it resumes from."""

import os
import shutil
from pathlib import Path

import pytest
import tokenizers
import transformers

import tiepoint
import training
from ranks import in_processes
from tiepoint.transformers import Trainer
from trainers import At, names, resumed_step, stopped, trained, trainer

STOCK = transformers.Trainer


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def visible(folder):
    return sorted(set(os.listdir(folder)) - {".tiepoint"})


def with_tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, unk_token="a"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    return {"processing_class": tokenizer, "data_collator": transformers.default_data_collator}


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    """Another run, at step 8."""
    folder = tmp_path_factory.mktemp("other")
    trained(trainer(folder, seed=1))
    return folder


@pytest.fixture(scope="module")
def stock_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    trained(trainer(folder, kind=STOCK, given=with_tokenizer(), max_steps=4))
    return folder


@pytest.fixture
def stock(stock_run, folder):
    """The run's folder, in which the stock Trainer has saved steps 2 and 4."""
    return shutil.copytree(stock_run, folder)


def test_the_limit_waits_for_a_reader_and_leaves_a_users_file(folder):
    trained(trainer(folder, max_steps=2))
    (folder / "checkpoint-2" / "config.yaml").write_text("mine")
    held = [tiepoint.open(folder).checkpoint("checkpoint-2")]

    def let_go():
        assert names(folder) == ["checkpoint-2", "checkpoint-4"]
        held.clear()

    trained(trainer(folder, given={"callbacks": [At(5, let_go)]}, save_total_limit=1), True)
    assert names(folder) == ["checkpoint-8"]
    assert contents(folder / "checkpoint-2") == {"config.yaml": b"mine"}


def test_copies_and_links_neither_go_nor_count(folder, other, stock_run):
    trained(trainer(folder, max_steps=4))
    shutil.copytree(other / "checkpoint-2", folder / "checkpoint-0")
    (folder / "checkpoint-1").symlink_to(other / "checkpoint-4")
    (folder / "checkpoint-3").symlink_to(stock_run / "checkpoint-4")
    before = contents(other / "checkpoint-4"), contents(stock_run)
    trained(trainer(folder, save_total_limit=2), True)
    assert visible(folder) == [f"checkpoint-{n}" for n in (0, 1, 3, 6, 8)]
    assert (contents(other / "checkpoint-4"), contents(stock_run)) == before


def test_a_failure_to_prune_is_reported_once(folder):
    class Unable(tiepoint.Checkpointer):
        def prune(self, *given, **named):
            raise tiepoint.UsageError("the daemon lacks this call")

    with Unable(folder) as ckpt, pytest.warns(tiepoint.CheckpointWarning, match="lacks") as seen:
        trained(trainer(folder, given={"checkpointer": ckpt}, save_total_limit=1))
    assert [one.category for one in seen].count(tiepoint.CheckpointWarning) == 1


def test_what_pruning_left_is_no_stock_checkpoint(folder):
    mine = {"checkpoint-2": "model.safetensors", "checkpoint-50": "trainer_state.json"}
    for name, file in mine.items():
        (folder / name).mkdir(parents=True)
        (folder / name / file).write_text("mine")
    with pytest.warns(tiepoint.CheckpointWarning, match="model.safetensors.replaced"):
        trained(trainer(folder, max_steps=4, save_total_limit=1))
    assert resumed_step(folder) == 4
    assert contents(folder / "checkpoint-2") == {"model.safetensors.replaced": b"mine"}
    assert contents(folder / "checkpoint-50") == {"trainer_state.json": b"mine"}


def test_the_limit_removes_only_the_stock_trainers_files(stock, stock_run):
    (stock / "checkpoint-2" / "eval").mkdir()
    mine = dict.fromkeys(["eval/config.json", "model_ema.pt", "pytorch_model.bin"], b"mine")
    for name, data in mine.items():
        (stock / "checkpoint-2" / name).write_bytes(data)
    (stock / "checkpoint-2" / "base").symlink_to(stock_run / "checkpoint-2")
    before = contents(stock_run)
    trained(trainer(stock, given=with_tokenizer(), max_steps=6, save_total_limit=1), True)
    assert visible(stock) == ["checkpoint-2", "checkpoint-6"]
    (stock / "checkpoint-2" / "base").unlink()
    assert contents(stock / "checkpoint-2") == mine
    assert contents(stock_run) == before


def test_users_files_join_the_checkpoint_that_replaces_a_stock_one(stock):
    place = stock / "checkpoint-2"
    (place / "state").mkdir()
    for name in ("notes.txt", "state/notes.txt", "training_args.json"):
        (place / name).write_text("mine")
    with pytest.warns(tiepoint.CheckpointWarning, match="training_args.json.replaced"):
        trained(trainer(stock, given=with_tokenizer(), max_steps=2))
    tiepoint.open(stock).verify("checkpoint-2")
    found = {name for name, data in contents(place).items() if data == b"mine"}
    assert found == {"notes.txt", "state/notes.txt", "training_args.json.replaced"}
    assert [path.stat().st_size < 1000 for path in place.glob("optimizer.pt*")] == [True]
    assert visible(stock) == ["checkpoint-2", "checkpoint-4"]


@pytest.mark.parametrize("run", ["other", "stock_run"])
def test_a_link_at_the_step_being_saved_gives_way(folder, run, request):
    behind = request.getfixturevalue(run) / "checkpoint-2"
    folder.mkdir()
    (folder / "checkpoint-2").symlink_to(behind)
    before = contents(behind)
    with pytest.warns(tiepoint.CheckpointWarning, match="checkpoint-2.replaced"):
        trained(trainer(folder, max_steps=2))
    assert contents(behind) == before
    assert (folder / "checkpoint-2.replaced").readlink() == behind


@pytest.mark.filterwarnings("ignore:could not clear up after earlier saves")
@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_failed_save_puts_the_stock_folder_back(stock, asynchronous):
    before = contents(stock / "checkpoint-2")
    (stock / ".tiepoint").mkdir()
    (stock / ".tiepoint" / "staging").write_text("no folder")
    with pytest.raises(tiepoint.Error):
        trained(trainer(stock, given={"checkpointer": {"asynchronous": asynchronous}}, max_steps=2))
    assert visible(stock) == ["checkpoint-2", "checkpoint-4"]
    assert contents(stock / "checkpoint-2") == before


def test_an_exception_during_an_asynchronous_save_strands_nothing(stock):
    (stock / "checkpoint-2" / "notes.txt").write_text("mine")
    stopped(trainer(stock, given=with_tokenizer() | {"checkpointer": {"asynchronous": True}}), 3)
    assert visible(stock) == ["checkpoint-2", "checkpoint-4"]
    assert (stock / "checkpoint-2" / "notes.txt").exists() and names(stock) == ["checkpoint-2"]


@pytest.mark.parametrize("resume", [True, "checkpoint-4"])
def test_a_crash_before_the_commit_is_undone_at_the_next_start(stock, resume):
    (stock / "checkpoint-4").rename(stock / "replaced-checkpoint-4-ab_d1234")
    assert resumed_step(stock, resume is True or str(stock / resume)) == 4
    assert visible(stock) == ["checkpoint-2", "checkpoint-4"]


def test_a_crash_after_the_commit_or_in_pruning_is_finished_at_the_next_start(folder, stock_run):
    trained(trainer(folder, max_steps=4, save_steps=4))
    for name in ("replaced-checkpoint-4-abcd1234", "pruned-checkpoint-2-abcd1234"):
        shutil.copytree(stock_run / "checkpoint-4", folder / name)
        (folder / name / "notes.txt").write_text("mine")
        (folder / name / "model.safetensors").unlink()
    trained(trainer(folder, given=with_tokenizer(), max_steps=5), True)
    assert visible(folder) == ["checkpoint-2", "checkpoint-4", "checkpoint-5"]
    assert contents(folder / "checkpoint-2") == {"notes.txt": b"mine"}
    left = {"notes.txt", "rng_state.pth", "optimizer.pt.replaced"}
    assert left & set(os.listdir(folder / "checkpoint-4")) == {"notes.txt"}


@pytest.mark.parametrize("bring", [shutil.copytree, os.symlink])
@pytest.mark.parametrize("kind", [Trainer, STOCK], ids=["ours", "stock"])
def test_another_runs_checkpoint_is_passed_over(folder, other, bring, kind):
    trained(trainer(folder, kind=kind, max_steps=2))
    bring(other / "checkpoint-6", folder / "checkpoint-6")
    with pytest.warns(tiepoint.CheckpointWarning, match="passed over 'checkpoint-6'"):
        assert resumed_step(folder) == 2


@pytest.mark.parametrize("bring", [shutil.copytree, os.symlink])
@pytest.mark.parametrize("run", ["other", "stock_run"])
def test_a_run_of_only_copies_or_links_resumes(folder, run, bring, request):
    folder.mkdir()
    for name in ("checkpoint-4", "checkpoint-2"):
        bring(request.getfixturevalue(run) / name, folder / name)
    assert resumed_step(folder) == 4


def test_the_runs_own_checkpoint_resumes_from_behind_a_link(folder, tmp_path):
    trained(trainer(folder, max_steps=4))
    (folder / "checkpoint-4").symlink_to((folder / "checkpoint-4").rename(tmp_path / "moved"))
    assert resumed_step(folder) == 4


@pytest.mark.parametrize("file", ["model.safetensors", "tiepoint.json"])
def test_a_truncated_newest_checkpoint_is_not_skipped(folder, other, file):
    shutil.copytree(other, folder)
    os.truncate(folder / "checkpoint-8" / file, 9)
    with pytest.raises(tiepoint.CorruptionError, match=file):
        trainer(folder).train(True)


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    trained(trainer("~/a", kind=STOCK, max_steps=2))
    one = trainer("out", given={"checkpointer": "~/a"}, max_steps=4, save_total_limit=1)
    trained(one, "~/a/checkpoint-2")
    one.save_model("~/model")
    assert visible(tmp_path / "home" / "a") == ["checkpoint-4"]
    assert (tmp_path / "home" / "model" / "config.json").exists()
    assert not (tmp_path / "~").exists()


@pytest.mark.parametrize("kind", [Trainer, STOCK], ids=["ours", "stock"])
def test_save_model_leaves_weights_of_another_format(folder, kind):
    folder.mkdir()
    (folder / "pytorch_model.bin").write_text("mine")
    trainer(folder, kind=kind).save_model()
    assert (folder / "pytorch_model.bin").read_text() == "mine"


def test_a_model_is_not_published_through_links(tmp_path):
    class WithPooling(Trainer):
        def _save(self, output_dir, state_dict=None):
            super()._save(output_dir, state_dict)
            Path(output_dir, "pooling").mkdir()
            Path(output_dir, "pooling", "config.json").write_text("ours")

    out, base = tmp_path / "out", tmp_path / "base"
    (base / "pooling").mkdir(parents=True)
    for name in ("model.safetensors", "pooling/config.json"):
        (base / name).write_text("base")
    out.mkdir()
    for name in ("model.safetensors", "pooling"):
        (out / name).symlink_to(base / name)
    with pytest.warns(tiepoint.CheckpointWarning, match="replaced"):
        trainer(out, kind=WithPooling).save_model()
    assert set(contents(base).values()) == {b"base"}
    assert (out / "pooling" / "config.json").read_text() == "ours"
    assert (out / "model.safetensors.replaced").is_symlink()


def test_save_model_removes_only_an_earlier_models_weights(folder):
    one = trainer(folder, given={"checkpointer": {"max_file_size": 4000}})
    mine = {"model-1-of-2.safetensors", "model_ema.safetensors", "adapter_model.safetensors"}
    for name in {"model.safetensors", "model-00001-of-00099.safetensors"} | mine:
        (folder / name).write_text("old")
    one.save_model()
    assert {name for name, data in contents(folder).items() if data == b"old"} == mine
    assert not {"tiepoint.json", "state"} & set(os.listdir(folder))
    type(one.model).from_pretrained(folder)


def replace_on_ranks(folder):
    training.as_launched()
    trained(trainer(folder, given=with_tokenizer(), max_steps=2))


def test_two_ranks_replace_a_stock_checkpoint(stock):
    in_processes(2, replace_on_ranks, stock)
    assert names(stock) == ["checkpoint-2"]
    left = set(contents(stock / "checkpoint-2")) - set(tiepoint.open(stock).files("checkpoint-2"))
    assert left == {"tiepoint.json"}
