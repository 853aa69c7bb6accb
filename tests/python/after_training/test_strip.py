import os
import shutil
import stat
from pathlib import Path

import pytest
import torch
import transformers

import tiepoint
from models import Tied, tiny
from programs import refused, run
from ranks import on_threads
from runs import leftovers, names, serving
from trained import (
    STRIPPED_STATE,
    WHOLE_STATE,
    as_json,
    assert_all_four_work,
    assert_equal,
    assert_killed_strips_leave_it_whole_or_stripped,
    assert_mirror_follows_strips,
    stripped,
    train_run,
)

STORED = Path(__file__).parents[2] / "formats"


def state_files(checkpoint):
    return sorted(os.listdir(Path(checkpoint, "state")))


def test_it_keeps_its_name_metrics_and_model_files_and_still_serves(folder):
    weights = train_run(folder, model=tiny("gpt2"))
    before, file = tiepoint.open(folder).list()[0], folder / "step-1" / "model.safetensors"
    (folder / "step-1" / "notes.txt").write_text("mine")
    untouched = file.stat().st_ctime_ns
    assert as_json("strip", folder / "step-1") == {"stripped": "step-1"}

    after = tiepoint.open(folder).list()[0]
    for field in ("name", "path", "metrics", "step", "time", "sequence", "ties"):
        assert getattr(after, field) == getattr(before, field)
    assert after.stripped
    assert after.size < before.size * 0.4
    assert (file.stat().st_ctime_ns, state_files(after.path)) == (untouched, STRIPPED_STATE)
    assert (folder / "step-1" / "notes.txt").read_text() == "mine"
    assert not leftovers(folder)
    run("verify", after.path)
    assert_equal(transformers.GPT2LMHeadModel.from_pretrained(after.path).state_dict(), weights[1])
    assert tiepoint.open(folder).load(before).extra == {}
    assert "stripped" in run("ls", folder).stdout
    assert tiepoint.strip(after.path) == after


def test_all_four_commands_work_on_a_folder_and_through_a_daemon(tmp_path):
    assert_all_four_work(tmp_path / "plain")
    with serving(tmp_path / "served") as address:
        assert_all_four_work(address)


class Remembering(torch.nn.Linear):
    """Its extra state has a tensor and a value, which differ between ranks."""

    def __init__(self, rank):
        torch.manual_seed(0)
        super().__init__(3, 3)
        self.register_buffer("running_mean", torch.full((3,), float(rank)))
        self.memory = {"seen": torch.full((2,), rank), "by": f"rank {rank}"}

    def get_extra_state(self):
        return self.memory

    def set_extra_state(self, state):
        self.memory = state


def test_what_belongs_to_the_model_stays_for_each_rank(folder):
    models, fresh = [Remembering(rank) for rank in range(2)], [Remembering(9) for _ in range(2)]

    def save(ckpt):
        extra = {"secret": tiepoint.PerRank("a needle"), "moment": torch.ones(9)}
        for name in "ab":
            ckpt.save(name, models[ckpt.rank], extra=extra, dtype=torch.bfloat16)

    on_threads(folder, 2, save)
    tiepoint.strip(folder / "a")
    run("verify", folder / "a")
    assert not any(b"a needle" in path.read_bytes() for path in (folder / "a/state").iterdir())
    on_threads(folder, 2, lambda ckpt: ckpt.load("a", fresh[ckpt.rank]))
    for rank, model in enumerate(fresh):
        assert (model.memory["by"], model.memory["seen"].tolist()) == (f"rank {rank}", [rank] * 2)
        assert model.running_mean.tolist() == [rank] * 3
        assert_equal(model.weight, models[rank].weight)


def test_it_is_refused_where_the_state_is_needed(target):
    train_run(target, steps=4)
    reader = tiepoint.open(target)
    with tiepoint.Checkpointer(target) as ckpt:
        ckpt.save("weights", Tied())
    assert "a job would resume from" in refused("strip", f"{target}/step-4")
    reader.pin("step-1")
    assert "is pinned" in refused("strip", f"{target}/step-1")
    weights = reader.weights("step-2")
    assert "is being read" in refused("strip", f"{target}/step-2")
    assert dict(weights)
    assert stripped(target) == []
    assert reader.strip("step-2").stripped
    assert as_json("strip", f"{target}/weights") == {"unchanged": "weights"}
    refused("strip", target, code=2)


def test_the_command_goes_on_past_one_that_is_refused(folder):
    train_run(folder)
    message = refused("strip", *(folder / f"step-{step}" for step in (1, 3, 2)))
    assert "a job would resume from" in message and "could not strip 1 of 3" in message
    assert stripped(folder) == ["step-1", "step-2"]


def test_the_one_before_a_damaged_latest_keeps_its_state(folder):
    train_run(folder)
    os.truncate(folder / "step-3/state/tensors.safetensors", 10)
    assert "a job would resume from" in refused("strip", folder / "step-2")


def test_no_job_resumes_from_it_or_silently_from_before_it(folder):
    train_run(folder)
    tiepoint.strip(folder / "step-2")
    reader, model = tiepoint.open(folder), Tied()
    for state in ({"optimizer": torch.optim.Adam(model.parameters())}, {"extra": {"epoch": 0}}):
        with pytest.raises(tiepoint.LayoutError, match="has been stripped"):
            reader.load("step-2", model, **state)
    assert "has been stripped" in refused("rollback", folder / "step-2")
    reader.delete("step-3")
    with tiepoint.Checkpointer(folder, keep_last=1) as ckpt:
        with pytest.raises(tiepoint.UsageError, match="go back to 'step-1' with"):
            next(ckpt.steps(9, model))
        assert ckpt.latest().name == "step-2"
        ckpt.rollback("step-1")
        assert ckpt.latest(with_state=True).name == "step-1"


def test_the_trainer_refuses_to_resume_from_it(tmp_path, forget_the_accelerator):
    from tiepoint.transformers import Trainer

    data = [{"input_ids": torch.arange(3, 8), "labels": torch.arange(3, 8)}] * 8
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=3, save_steps=1, use_cpu=True, report_to=[]
    )
    Trainer(tiny("gpt2"), arguments, train_dataset=data, checkpointer={"keep_state": 1}).train()
    assert stripped(tmp_path) == ["checkpoint-1", "checkpoint-2"]
    with pytest.raises(tiepoint.UsageError, match="has been stripped"):
        Trainer(tiny("gpt2"), arguments, train_dataset=data).train(str(tmp_path / "checkpoint-1"))


def test_keep_state_strips_the_older_ones_and_deletes_none(target):
    weights = train_run(target, steps=5, keep_state=2)
    assert stripped(target) == ["step-1", "step-2", "step-3"]
    assert_equal(tiepoint.open(target).load("step-1").model, weights[1])


def test_keep_state_works_beside_the_other_rules(folder):
    train_run(folder, steps=6, keep_state=1, keep_last=2, keep_every=3)
    assert (names(folder), stripped(folder)) == (
        ["step-3", "step-5", "step-6"],
        ["step-3", "step-5"],
    )
    assert sorted(os.listdir(folder)) == [".tiepoint", "step-3", "step-5", "step-6"]


def test_keep_state_counts_no_save_that_is_pruned(folder):
    train_run(folder, steps=6, keep_state=2, keep_last=1, keep_every=3)
    assert (names(folder), stripped(folder)) == (["step-3", "step-6"], [])


def test_keep_state_skips_the_pinned_and_the_held_and_counts_only_sound_saves(folder):
    with tiepoint.Checkpointer(folder, keep_state=1) as ckpt:

        def save(name, value=1.0):
            ckpt.save(name, {"w": torch.tensor([value])}, extra={"epoch": 1})

        save("pinned")
        ckpt.pin("pinned")
        save("held")
        held = ckpt.checkpoint("held")
        save("sound")
        save("diverged", torch.nan)
        ckpt.save("weights", {"w": torch.ones(1)})
        assert stripped(folder) == []
        del held
        save("last")
    assert stripped(folder) == ["held", "sound", "diverged"]


class WithExtraState(torch.nn.Linear):
    def get_extra_state(self):
        return {"version": 1}

    def set_extra_state(self, state):
        pass


def test_a_modules_extra_state_is_no_training_state(folder):
    model = WithExtraState(2, 2)
    with tiepoint.Checkpointer(folder, keep_last=1, keep_state=1) as ckpt:
        ckpt.save("step-1", model, optimizer=torch.optim.Adam(model.parameters()))
        ckpt.save("best", model)
        assert ckpt.latest(with_state=True).name == "step-1"


def test_keep_state_gives_up_no_optimizer_for_a_note_or_a_second_save_of_a_step(folder):
    weights = {"w": torch.ones(99)}
    with tiepoint.Checkpointer(folder, keep_state=2) as ckpt:
        for step in (1, 2, 3):
            ckpt.save(f"step-{step}", weights, step=step, extra={"moment": torch.ones(99)})
        ckpt.save("last", weights, step=3, extra={"moment": torch.ones(99)})
        for step in (4, 5):
            ckpt.save(f"best-{step}", weights, step=step, extra={"accuracy": 0.9})
    assert stripped(folder) == ["step-1"]


def test_keep_last_gives_up_no_optimizer_for_a_note(target):
    with tiepoint.Checkpointer(target, keep_last=1) as ckpt:

        def save(name, **extra):
            ckpt.save(name, {"w": torch.ones(99)}, extra=extra)
            return [info.name for info in ckpt.list()]

        save("step-1", moment=torch.ones(99))
        assert save("best-1", accuracy=0.8) == ["step-1", "best-1"]
        assert save("best-2", accuracy=0.9) == ["step-1", "best-2"]
        assert save("weights") == ["step-1", "best-2", "weights"]
        assert save("step-2", moment=torch.ones(50)) == ["step-2"]


@pytest.mark.parametrize("place", [os.symlink, shutil.copytree])
def test_no_job_starts_from_scratch_beside_a_stripped_link_or_copy(folder, tmp_path, place):
    train_run(folder, keep_state=1)
    (tmp_path / "new").mkdir()
    place(folder / "step-2", tmp_path / "new/step-2")
    with (
        tiepoint.Checkpointer(tmp_path / "new") as ckpt,
        pytest.raises(tiepoint.UsageError, match="stripped"),
    ):
        next(ckpt.steps(9, Tied()))


@pytest.mark.parametrize("averages", [False, True])
def test_a_job_abandons_nothing_for_a_checkpoint_without_state(folder, averages):
    train_run(folder)
    start = tiepoint.strip(folder / "step-1")
    if averages:
        start = tiepoint.average(folder, folder / "mean", last=2)
    with tiepoint.Checkpointer(folder) as ckpt:
        ckpt.begin_training(resumes_from=start)
        with pytest.warns(tiepoint.CheckpointWarning, match="did not roll back"):
            ckpt.save("weights", Tied())
        assert ckpt.latest(with_state=True).name == "step-3"


def test_a_daemon_has_the_rule_too(tmp_path):
    from ending import daemon_at

    with daemon_at(tmp_path, "127.0.0.1:0", "--keep-state=1") as address:
        train_run(f"grpc://{address}/run")
        train_run(f"grpc://{address}/own", keep_last=9)
    assert (stripped(tmp_path / "run"), stripped(tmp_path / "own")) == (["step-1", "step-2"], [])


def test_a_mirror_follows_it(folder, target, tmp_path):
    assert_mirror_follows_strips(tmp_path / "source", target)


def test_a_mirror_copies_the_newer_state_before_it_gives_up_the_older(folder, tmp_path):
    train_run(folder, steps=1)
    next(tiepoint.mirror(folder, tmp_path / "backup"))
    with tiepoint.Checkpointer(folder, keep_state=1) as ckpt:
        ckpt.save("step-2", Tied(), extra={"moments": torch.ones(9999)})
    copies = tiepoint.mirror(folder, tmp_path / "backup", timeout=30)
    assert [(one.name, one.stripped) for one in (next(copies), next(copies))] == [
        ("step-2", False),
        ("step-1", True),
    ]


def test_a_mirror_has_a_rule_of_its_own(folder, tmp_path):
    train_run(folder)
    copies = tiepoint.open(folder).mirror(tmp_path / "backup", keep_state=1, timeout=0.5)
    assert [next(copies).name for _ in range(3)] == ["step-1", "step-2", "step-3"]
    tiepoint.strip(folder / "step-1")
    with pytest.raises(tiepoint.TimeoutError):
        next(copies)
    assert (stripped(folder), stripped(tmp_path / "backup")) == (["step-1"], ["step-1", "step-2"])


def mirror_all(source, backup, **options):
    with pytest.raises(tiepoint.TimeoutError):
        list(tiepoint.mirror(source, backup, timeout=0.5, **options))


def test_a_mirror_strips_neither_against_its_own_rule_nor_somebodys_copy(folder, tmp_path):
    train_run(folder)
    mirror_all(folder, tmp_path / "ruled", keep_state=3)
    tiepoint.open(folder).copy("step-1", tmp_path / "copied")
    tiepoint.strip(folder / "step-1")
    mirror_all(folder, tmp_path / "ruled", keep_state=3)
    mirror_all(folder, tmp_path / "copied")
    assert stripped(tmp_path / "ruled") == stripped(tmp_path / "copied") == []


def test_after_a_rollback_a_mirror_copies_the_state_that_it_had_stripped(folder, tmp_path):
    train_run(folder)
    mirror_all(folder, tmp_path / "backup", keep_state=1)
    tiepoint.open(folder).rollback("step-2")
    mirror_all(folder, tmp_path / "backup", keep_state=1)
    backup = tiepoint.open(tmp_path / "backup")
    assert backup.load(backup.latest(with_state=True)).extra["epoch"] == 2


def test_it_can_be_copied_amended_exported_and_pruned(folder, tmp_path):
    weights = train_run(folder, model=tiny("gpt2"), keep_state=1)
    assert tiepoint.open(folder).copy("step-1", tmp_path / "other").stripped
    (folder / "step-2/generation_config.json").unlink()
    assert tiepoint.open(folder).amend("step-2") == ["generation_config.json"]
    for place in (tmp_path / "other/step-1", folder / "step-2"):
        run("verify", place)
    run("export", folder / "step-2", tmp_path / "plain")
    assert_equal(
        transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "plain").state_dict(), weights[2]
    )
    tiepoint.open(folder).prune(1)
    assert sorted(os.listdir(folder)) == [".tiepoint", "step-3"]


@pytest.mark.parametrize("mode", [0o600, 0o644])
def test_its_new_files_are_as_private_as_the_old_whatever_the_umask(folder, mode):
    train_run(folder)
    for path in (folder / "step-1").rglob("*.*"):
        path.chmod(mode)
    umask = os.umask(0o077 if mode == 0o644 else 0)
    try:
        tiepoint.strip(folder / "step-1")
    finally:
        os.umask(umask)
    assert {stat.S_IMODE(path.stat().st_mode) for path in (folder / "step-1").rglob("*.*")} == {
        mode
    }


def test_a_link_is_not_stripped_through(folder, tmp_path):
    train_run(tmp_path / "other")
    train_run(folder)
    (folder / "link").symlink_to(tmp_path / "other/step-3")
    assert "symbolic link" in refused("strip", folder / "link")
    assert state_files(tmp_path / "other/step-3") == WHOLE_STATE


def test_a_killed_strip_leaves_it_whole_or_stripped(folder):
    assert_killed_strips_leave_it_whole_or_stripped(
        folder, 12, lambda name: state_files(folder / name)
    )


@pytest.mark.parametrize("release", ["run-v1", "run-v2"])
def test_a_checkpoint_of_an_earlier_release_can_be_stripped(folder, release):
    shutil.copytree(STORED / release, folder)
    reader = tiepoint.open(folder)
    reader.unpin("step-1")
    weights = reader.load("step-1", only="*").model
    assert reader.strip("step-1").stripped
    reader.verify("step-1")
    assert_equal(reader.load("step-1").model, weights)


def test_a_stored_strip_and_average_open(folder):
    """tests/formats/run-stripped is never changed."""
    shutil.copytree(STORED / "run-stripped", folder)
    reader = tiepoint.open(folder)
    assert [(one.name, one.stripped, one.averaged) for one in reader.list()] == [
        ("mean", False, ["step-1", "step-2"]),
        ("step-1", True, []),
        ("step-2", False, []),
    ]
    for name, value in {"mean": 1.5, "step-1": 1, "step-2": 2}.items():
        reader.verify(name)
        assert reader.load(name, {"w": torch.zeros(4)}).model["w"].tolist() == [value] * 4
