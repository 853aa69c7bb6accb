import os
import random
import shutil
from pathlib import Path

import accelerate
import numpy as np
import pytest
import torch
from accelerate.utils import DataLoaderConfiguration, ProjectConfiguration

import tiepoint
import training
from checks import assert_same, weights
from models import Tied, from_pretrained, tiny, tokens
from ranks import command, in_processes
from tiepoint.accelerate import load_state, prepare, save_state, wait, wait_copied

pytestmark = pytest.mark.usefixtures("forget_the_accelerator")


class Counter:
    def __init__(self):
        self.count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class Job:
    """Two models with an optimizer each, a scheduler, a shuffled loader and a registered object."""

    def __init__(self, seed, stateful=False, **options):
        accelerate.utils.set_seed(seed)
        loading = DataLoaderConfiguration(
            use_seedable_sampler=True, use_stateful_dataloader=stateful
        )
        self.accelerator = accelerate.Accelerator(cpu=True, dataloader_config=loading, **options)
        self.models, self.optimizers = [], []
        for model in (tiny("gpt2", seed).train(), tiny("llama", seed)):
            optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
            model, optimizer = self.accelerator.prepare(model, optimizer)
            self.models.append(model)
            self.optimizers.append(optimizer)
        rows = torch.cat([tokens(n) for n in range(4)])
        self.loader, self.scheduler = self.accelerator.prepare(
            torch.utils.data.DataLoader(rows, batch_size=2, shuffle=True),
            torch.optim.lr_scheduler.StepLR(self.optimizers[0], 3),
        )
        self.counter = Counter()
        self.accelerator.register_for_checkpointing(self.counter)

    def step(self, batch):
        scale = random.random() + np.random.rand()
        for model, optimizer in zip(self.models, self.optimizers, strict=True):
            self.accelerator.backward(scale * model(batch, labels=batch).loss)
            optimizer.step()
            optimizer.zero_grad()
        self.scheduler.step()
        self.counter.count += 1

    def epoch(self):
        for batch in self.loader:
            self.step(batch)
        return self.state()

    def state(self):
        models = [self.accelerator.unwrap_model(model) for model in self.models]
        return [*map(training.whole_weights, models), self.counter.count]


def resumes_exactly(path, **options):
    job = Job(0, **options)
    saved = job.epoch()
    job.accelerator.step = 7
    assert str(save_state(job.accelerator, path)) == str(path)
    expected = job.epoch()
    resumed = Job(1, **options)
    load_state(resumed.accelerator, path)
    assert resumed.accelerator.step == 7
    assert_same(resumed.epoch(), expected)
    return saved, type(next(resumed.models[0].parameters())).__name__


def test_training_goes_on_as_if_never_stopped(target):
    saved, _ = resumes_exactly(f"{target}/a")
    path = tiepoint.open(target).latest().path
    assert_same(weights(from_pretrained(type(tiny("gpt2")), path)), saved[0])
    assert_same(weights(from_pretrained(type(tiny("llama")), f"{path}/model_1")), saved[1])


def overlaps(folder):
    naming = ProjectConfiguration(folder, automatic_checkpoint_naming=True, total_limit=2)
    job, states = Job(0, project_config=naming), []
    prepare(job.accelerator)
    for batch in job.loader:
        job.step(batch)
        states.append(job.state())
        last = save_state(job.accelerator, overlap=True)
    wait_copied(job.accelerator)
    job.epoch()
    load_state(job.accelerator, last)
    assert_same(job.state(), states[-1])
    job.accelerator.wait_for_everyone()
    kept = tiepoint.open(folder / "checkpoints").list()
    assert [info.name for info in kept] == [f"checkpoint_{len(states) - n}" for n in (2, 1)]
    load_state(job.accelerator, kept[0].path)
    assert_same(job.state(), states[-2])


def overlaps_when_launched(folder):
    training.as_launched()
    overlaps(folder)


def test_overlapped_saves_are_exact_and_pruned(tmp_path):
    overlaps(tmp_path / "alone")
    in_processes(2, overlaps_when_launched, tmp_path / "two")


def start_a_save_that_fails(job, *place):
    job.counter.count = {"gap": tiepoint.Shard(torch.zeros(1), (2,), (0,))}
    save_state(job.accelerator, *place, overlap=True)
    job.counter.count = 0


def test_an_overlapped_saves_failure_is_raised_and_costs_no_other(tmp_path):
    naming = ProjectConfiguration(tmp_path, automatic_checkpoint_naming=True, total_limit=1)
    job, run = Job(0, project_config=naming), tiepoint.open(tmp_path / "checkpoints")
    save_state(job.accelerator)
    start_a_save_that_fails(job)
    with pytest.raises(tiepoint.LayoutError, match="checkpoint_1"):
        wait(job.accelerator)
    assert [info.name for info in run.list()] == ["checkpoint_0"]
    start_a_save_that_fails(job)
    with pytest.raises(tiepoint.LayoutError, match="'checkpoint_3' has been started"):
        save_state(job.accelerator, overlap=True)
    assert save_state(job.accelerator, overlap=True).name == "checkpoint_4"
    wait(job.accelerator)
    assert [info.name for info in run.list()] == ["checkpoint_4"]


def test_a_failure_costs_no_save_to_another_run_and_any_load_waits(tmp_path):
    job, other = Job(0), Job(1)
    start_a_save_that_fails(job, tmp_path / "one/state")
    with pytest.raises(tiepoint.LayoutError, match="gap.*'state' has been started"):
        save_state(job.accelerator, tmp_path / "two/state", overlap=True)
    load_state(other.accelerator, tmp_path / "two/state")
    assert_same(other.state(), job.state())


def distributed(path, sharded):
    training.as_launched()
    if not sharded:
        return resumes_exactly(path)
    training.allow_fsdp_on_the_cpu()
    plugin = accelerate.FullyShardedDataParallelPlugin(fsdp_version=2)
    return resumes_exactly(path, fsdp_plugin=plugin)


@pytest.mark.parametrize("kind", ["Parameter", "DTensor"], ids=["ddp", "fsdp2"])
def test_two_ranks_resume_and_so_does_one(folder, kind):
    (saved, found), _ = in_processes(2, distributed, folder / "latest", kind == "DTensor")
    assert found == kind
    alone = Job(1)
    load_state(alone.accelerator, folder / "latest")
    assert_same(alone.state(), saved)


def test_a_stateful_loader_goes_on_in_mid_epoch(folder):
    pytest.importorskip("torchdata", reason="./dev test transformers4 has it")
    job = Job(0, stateful=True)
    batches = iter(job.loader)
    next(batches)
    save_state(job.accelerator, folder / "a")
    resumed = Job(1, stateful=True)
    load_state(resumed.accelerator, folder / "a")
    assert_same(list(resumed.loader), list(batches))


def test_automatic_names_and_the_limit(tmp_path):
    def job(seed):
        settings = ProjectConfiguration(tmp_path, automatic_checkpoint_naming=True, total_limit=2)
        return Job(seed, project_config=settings)

    first, second = job(0), job(1)
    with pytest.raises(tiepoint.NotFoundError):
        load_state(second.accelerator)
    first.accelerator.project_configuration.iteration = 8
    for first.counter.count in range(3):
        path = save_state(first.accelerator)
    assert path == tmp_path / "checkpoints" / "checkpoint_10"
    assert [i.name for i in tiepoint.open(path.parent).list()] == ["checkpoint_9", "checkpoint_10"]
    load_state(second.accelerator)
    assert_same(second.state(), first.state())
    assert save_state(second.accelerator).name == "checkpoint_11"
    second.accelerator.project_configuration.iteration = 10
    with pytest.raises(tiepoint.ExistsError):
        save_state(second.accelerator)
    assert len(tiepoint.open(path.parent).list()) == 2


def test_the_scaler_and_an_optimizer_of_two_models(folder):
    def prepared(seed):
        accelerator = accelerate.Accelerator(cpu=True)
        accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2.0 + seed)
        models = [accelerator.prepare(Tied(seed + n)) for n in range(2)]
        optimizer = torch.optim.Adam([p for model in models for p in model.parameters()])
        accelerator.prepare(optimizer)
        return accelerator, models, optimizer

    accelerator, models, optimizer = prepared(0)
    sum(model(tokens(0)).sum() for model in models).backward()
    optimizer.step()
    save_state(accelerator, folder / "a")
    other, _, resumed = prepared(5)
    load_state(other, folder / "a")
    assert_same(resumed.state_dict(), optimizer.state_dict())
    assert other.scaler.get_scale() == 2


def test_hooks_write_files_into_the_commit_and_take_models_over(target):
    def save_hook(models, states, folder):
        models[0].save_pretrained(folder)
        states.clear()
        Path(folder, ".metadata").write_text("hidden")

    def load_hook(models, folder):
        models[0].load_state_dict(type(models[0]).from_pretrained(folder).state_dict())
        models.clear()
        assert Path(folder, ".metadata").read_text() == "hidden"

    job, resumed = Job(0), Job(1)
    saved, untouched = job.epoch(), resumed.state()
    job.accelerator.register_save_state_pre_hook(save_hook)
    resumed.accelerator.register_load_state_pre_hook(load_hook)
    save_state(job.accelerator, f"{target}/a")
    load_state(resumed.accelerator, f"{target}/a")
    assert_same(resumed.state(), [saved[0], untouched[1], saved[2]])
    assert_same(resumed.optimizers[1].state_dict(), job.optimizers[1].state_dict())


def test_a_hook_may_leave_tensors_out(folder):
    job = Job(0)
    job.accelerator.register_save_state_pre_hook(lambda _, states, __: states[1].popitem())
    save_state(job.accelerator, folder / "a")
    assert "lm_head.weight" not in tiepoint.open(folder).load("a", part="model_1").model
    assert tiepoint.open(folder).read_file("a", "config.json")


def test_a_hook_may_set_a_tensors_data(folder):
    def fill(_, states, __):
        for tensor in states[1].values():
            tensor.data = torch.ones_like(tensor)

    job = Job(0)
    job.accelerator.register_save_state_pre_hook(fill)
    save_state(job.accelerator, folder / "a")
    saved = tiepoint.open(folder).load("a", part="model_1").model
    assert {tensor.unique().item() for tensor in saved.values()} == {1}


def test_folders_that_exist(folder):
    job, resumed = Job(0), Job(1)
    saved = job.epoch()
    job.accelerator.save_state(folder / "stock", safe_serialization=False)
    load_state(resumed.accelerator, folder / "stock")
    assert_same(resumed.state(), saved)
    saved = job.epoch()
    with pytest.warns(tiepoint.CheckpointWarning, match=r"\.replaced"):
        save_state(job.accelerator, folder / "stock")
    assert Path(folder, "stock", "optimizer.bin.replaced").exists()
    with pytest.raises(FileNotFoundError):
        resumed.accelerator.load_state(folder / "stock")
    os.makedirs(folder / "empty")
    os.makedirs(folder / "mine" / "logs")
    for name in ("empty", "mine") * 2:
        save_state(job.accelerator, folder / name)
    assert Path(folder, "mine", "logs").exists()
    for name in ("stock", "empty", "mine"):
        load_state((resumed := Job(1)).accelerator, folder / name)
        assert_same(resumed.state(), saved)


@pytest.mark.parametrize("name", ["latest", ".hidden", "loss=0.5 a\tb"])
def test_a_folder_may_have_any_name(folder, name):
    job, resumed = Job(0), Job(1)
    save_state(job.accelerator, folder / "step-0")
    older = job.epoch()
    assert save_state(job.accelerator, folder / name) == folder / name
    os.rename(folder / name, folder / "previous")
    save_state(job.accelerator, folder / name)
    newer = job.epoch()
    save_state(job.accelerator, folder / name, overlap=True)
    load_state(resumed.accelerator, folder / name)
    job.epoch()
    save_state(job.accelerator, folder / "step-3")
    for path, expected in ((folder / "previous", older), (folder / name, newer)):
        load_state(resumed.accelerator, path)
        assert_same(resumed.state(), expected)
        assert_same(weights(from_pretrained(type(tiny("gpt2")), path)), expected[0])


def test_the_path_of_a_folder_named_latest_means_what_was_last_saved_there(folder):
    job, resumed = Job(0), Job(1)
    save_state(job.accelerator, folder / "latest")
    save_state(job.accelerator, folder / "step-1")
    found = command("tiepoint", "path", folder / "latest").stdout
    assert found == f"{folder}/latest/tiepoint-checkpoint\n"
    newer = job.epoch()
    job.accelerator.save_state(folder / "latest")
    load_state(resumed.accelerator, folder / "latest")
    assert_same(resumed.state()[0], newer[0])


def test_a_link_named_latest_gives_way(folder):
    job, resumed = Job(0), Job(1)
    older = job.state()
    (folder / "latest").symlink_to(save_state(job.accelerator, folder / "step-0"))
    newer = job.epoch()
    save_state(job.accelerator, folder / "latest")
    for name, expected in (("step-0", older), ("latest", newer)):
        load_state(resumed.accelerator, folder / name)
        assert_same(resumed.state(), expected)


def test_other_registered_objects_are_refused_before_anything_changes(folder):
    save_state(Job(0).accelerator, folder / "a")
    other = Job(1)
    before = other.state()
    other.accelerator.register_for_checkpointing(Counter())
    with pytest.raises(
        tiepoint.LayoutError, match="1 registered objects, and the Accelerator has 2"
    ):
        load_state(other.accelerator, folder / "a")
    assert_same(other.state(), before)


def numbering(project, **options):
    """An Accelerator with automatic names, and the one object that it saves."""
    settings = ProjectConfiguration(project, automatic_checkpoint_naming=True, **options)
    accelerator, counter = accelerate.Accelerator(cpu=True, project_config=settings), Counter()
    accelerator.register_for_checkpointing(counter)
    return accelerator, counter


def test_the_limit_waits_for_a_reader_and_what_it_leaves_blocks_nothing(tmp_path):
    run, (accelerator, _) = tmp_path / "checkpoints", numbering(tmp_path, total_limit=1)
    notes = save_state(accelerator) / "notes.txt"
    notes.write_text("mine")
    held = tiepoint.open(run).checkpoint("checkpoint_0")
    save_state(accelerator)
    assert len(tiepoint.open(run).list()) == 2
    del held
    save_state(accelerator)
    assert os.listdir(notes.parent) == ["notes.txt"]
    (run / "checkpoint_7").mkdir()
    (run / "checkpoint_7" / "notes.txt").write_text("mine")
    load_state(accelerator)
    assert save_state(numbering(tmp_path)[0]) == notes.parent
    assert notes.read_text() == "mine"


@pytest.mark.parametrize("bring", [shutil.copytree, os.symlink])
def test_automatic_naming_resumes_a_copy_only_in_a_run_with_none_of_its_own(tmp_path, bring):
    other, counter = numbering(tmp_path / "other", iteration=50)
    counter.count = 50
    run = tmp_path / "checkpoints"
    run.mkdir()
    bring(save_state(other), run / "checkpoint_50")
    accelerator, counter = numbering(tmp_path, total_limit=1)
    load_state(accelerator)
    assert counter.count == 50
    accelerator.project_configuration.iteration, counter.count = 3, 3
    save_state(accelerator)
    load_state(accelerator)
    assert counter.count == 3
    newest = save_state(accelerator)
    assert [info.name for info in tiepoint.open(run).list()] == ["checkpoint_50", "checkpoint_51"]
    os.truncate(newest / "state" / "table.pb", 1)
    with pytest.raises(tiepoint.CorruptionError):
        load_state(accelerator)


def test_automatic_naming_resumes_accelerates_own_folder_and_never_replaces_it(tmp_path):
    accelerator, counter = numbering(tmp_path)
    counter.count = 5
    accelerator.save_state()
    resumed, counter = numbering(tmp_path)
    with pytest.raises(tiepoint.ExistsError):
        save_state(resumed)
    load_state(resumed)
    assert counter.count == 5


def test_an_asynchronous_save_holds_the_state_of_its_call(tmp_path):
    job, other = Job(0), Job(1)
    save_state(job.accelerator, tmp_path / "state", asynchronous=True)
    job.counter.count = 99
    wait(job.accelerator)
    load_state(other.accelerator, tmp_path / "state")
    assert_same(other.state(), Job(0).state())
    with pytest.raises(tiepoint.UsageError, match="is asynchronous"):
        save_state(job.accelerator, tmp_path / "other", asynchronous=False, overlap=True)


def test_a_stripped_state_is_refused_with_its_cause(tmp_path):
    job = Job(0)
    for name in ("first", "second"):
        save_state(job.accelerator, tmp_path / name, keep_state=1)
    with pytest.raises(tiepoint.LayoutError, match="has been stripped"):
        load_state(job.accelerator, tmp_path / "first")
