"""The examples, and those in the manual, run as they are written."""

import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint.state_dict import get_state_dict

import tiepoint
import training
from checks import assert_same
from manual import (
    DOCS,
    FRAMEWORKS,
    PAGES,
    REFERENCE,
    ROOT,
    TASK_PAGES,
    blocks,
    commands,
    run_examples,
    run_here,
)
from models import tiny, tokenizer, tokens
from ranks import command, torchrun
from remote import wait_until


def test_the_fsdp2_example_is_killed_and_resumes_on_another_number_of_ranks(tmp_path):
    def losses(result):
        lines = re.findall(r"step (\d+) on \d ranks: loss (.+)", result.stdout)
        return {int(step): float(loss) for step, loss in lines}

    (tmp_path / "examples").symlink_to(ROOT / "examples")
    first, second = commands(ROOT / "README.md", "./dev run torchrun --nproc-per-node")
    killed = torchrun(*first[4:], cwd=tmp_path, check=False)
    assert killed.returncode != 0 and "SIGKILL" in killed.stderr, killed.stderr
    resumed = torchrun(*second[4:], cwd=tmp_path)
    before, after = losses(killed), losses(resumed)
    assert list(after) == list(range(12, 21))
    # Sums over other numbers of ranks round differently.
    assert after[12] == pytest.approx(before[12], abs=1e-3)
    assert after[20] < before[1] / 2
    assert re.search("from_pretrained opens .*out/run/step-20", resumed.stdout)


def readers_own_objects():
    """What a page may take for granted."""
    model = tiny("llama")
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 100)

    def train_one_step(batch=None):
        if scheduler.last_epoch < 2:
            model(tokens(0), labels=tokens(0)).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        scheduler.step()

    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": scheduler,
        "tokenizer": tokenizer(),
        "dataset": training.examples(),
        "train_one_step": train_one_step,
    }


LOOP, TROUBLE, YOUR_FRAMEWORK, MOVING = (
    DOCS / f"{name}.md" for name in ("loop", "trouble", "frameworks", "moving")
)
TESTED_APART = {FRAMEWORKS, LOOP, TROUBLE, YOUR_FRAMEWORK, MOVING}
WITH_EXAMPLES = [page for page in PAGES if blocks(page) and page not in TESTED_APART]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore:'pin_memory'")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: str(page.relative_to(ROOT)))
@pytest.mark.usefixtures("forget_the_accelerator")
def test_the_python_on_a_page_runs(page):
    own = readers_own_objects()
    if "ckpt.steps(200" in page.read_text():
        # Each epoch starts new workers.
        own["dataset"] = training.examples(2000)
    assert run_examples(page, **own)


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def weights(run):
    return tiepoint.open(run).load("latest").model


def steps_in(output):
    return [int(step) for step in re.findall(r"^step (\d+):", output, re.MULTILINE)]


@pytest.mark.usefixtures("here")
def test_the_commands_of_the_first_save():
    run_here(DOCS / "first-save.md", "Save", {})
    listed, shown, verified = commands(DOCS / "first-save.md", "tiepoint", "Look at the run")
    assert "step-1" in command(*listed).stdout
    assert "model.safetensors" in command(*shown).stdout
    command(*verified)


@pytest.fixture
def finished_loop(here, monkeypatch):
    """The variables of the loop's program, once it has run without its pauses."""
    names = {}
    with monkeypatch.context() as patch:
        patch.setattr("time.sleep", lambda seconds: None)
        run_here(LOOP, None, names)
    return names


def kill_the_loop_after(step):
    """Returns the last step that it printed."""
    with subprocess.Popen([sys.executable, "train.py"], stdout=subprocess.PIPE, text=True) as job:
        for line in job.stdout:
            if steps_in(line) == [step]:
                job.kill()
    assert job.returncode == -signal.SIGKILL
    return steps_in(line)[0]


@pytest.mark.usefixtures("finished_loop")
def test_the_loop_is_killed_and_ends_with_the_weights_of_an_unbroken_one():
    Path("checkpoints").rename("unbroken")
    (program,) = blocks(LOOP)
    Path("train.py").write_text(program)
    last = kill_the_loop_after(137)
    steps = steps_in(command(sys.executable, "train.py").stdout)
    assert steps[0] in (last, last + 1) and steps[-1] == 500
    assert_same(weights("checkpoints"), weights("unbroken"))


@pytest.mark.usefixtures("here")
def test_the_loop_goes_on_with_two_ranks():
    Path("train.py").write_text(blocks(LOOP)[0])
    last = kill_the_loop_after(137)
    ((*launcher, program),) = commands(LOOP, "tiepoint run")
    on_loopback = ["--local-addr=127.0.0.1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    steps = steps_in(command(*launcher, *on_loopback, program).stdout)
    assert steps[0] in (last, last + 1) and steps[-1] == 500
    assert tiepoint.open("checkpoints").latest().world_size == 2


def test_rolling_back_after_a_spike_skips_its_batches(finished_loop):
    data, batches = finished_loop["data"], []
    taken = data.epoch * len(data) - data.batches_left
    (rollback,) = commands(TROUBLE, "tiepoint rollback")
    command(*rollback)
    command(*commands(TROUBLE, "tiepoint stats")[0])
    run_here(TROUBLE, None, finished_loop | {"train_one_step": batches.append})
    assert len(batches) == 200
    assert data.epoch * len(data) - data.batches_left == taken + 50


def test_going_on_after_damage(finished_loop):
    tiepoint.copy("checkpoints/step-500", "backup")
    file = Path("checkpoints/step-500/model.safetensors")
    file.write_bytes(file.read_bytes()[:-4] + b"oops")
    with pytest.raises(tiepoint.CorruptionError, match="whose files are all there is 'step-400'"):
        weights("checkpoints")
    for words in commands(TROUBLE, "tiepoint", "A file is damaged"):
        command(*words)
    assert tiepoint.open("checkpoints").latest().name == "step-400"
    command(*re.search("`(tiepoint cp .*?)`", TROUBLE.read_text())[1].split())
    assert tiepoint.open("checkpoints").load("latest").info.name == "step-500"


@pytest.mark.filterwarnings("ignore:'pin_memory'", "ignore:fan_in_fan_out")
@pytest.mark.usefixtures("here", "forget_the_accelerator")
def test_the_trainer_with_lora_starts_and_resumes():
    """A folder with the name of the hub's model stands for it."""
    tiny("gpt2").save_pretrained("openai-community/gpt2")
    tokenizer().save_pretrained("openai-community/gpt2")
    run_here(YOUR_FRAMEWORK, "The transformers Trainer", {})
    assert Path("adapter/adapter_model.safetensors").exists()
    unbroken = weights("lora")
    command(*re.search("`(tiepoint rollback .*?)`", YOUR_FRAMEWORK.read_text())[1].split())
    kept = tiepoint.open("lora").latest()
    run_here(YOUR_FRAMEWORK, "The transformers Trainer", {})
    assert kept.id in [info.id for info in tiepoint.open("lora").list() if not info.abandoned]
    assert_same(weights("lora"), unbroken)


@pytest.mark.usefixtures("forget_the_accelerator")
def test_the_example_for_accelerate():
    assert run_examples(YOUR_FRAMEWORK, "accelerate", **readers_own_objects())


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.usefixtures("here")
def test_moving_from_dcp_and_back():
    def state_of(own):
        model, optimizer = get_state_dict(own["model"], own["optimizer"])
        return {"model": model, "optimizer": optimizer}

    old = readers_own_objects()
    old["train_one_step"]()
    dcp.save(state_of(old), checkpoint_id="old/step-1000")
    run_here(MOVING, "PyTorch's distributed checkpoint", readers_own_objects())
    back = state_of(readers_own_objects())
    dcp.load(back, checkpoint_id="back/step-1000")
    assert_same(back, state_of(old))
    for words in commands(MOVING, "tiepoint", "Only the weights"):
        command(sys.executable, "-m", *words)


@pytest.mark.usefixtures("here", "forget_the_accelerator")
def test_moving_from_the_stock_trainer_and_back():
    dataset = training.examples()

    def stock(folder, steps, resume):
        arguments = training.arguments(folder, max_steps=steps, lr_scheduler_type="constant")
        trainer = transformers.Trainer(tiny("llama"), arguments, train_dataset=dataset)
        trainer.train(resume_from_checkpoint=resume)
        return trainer.model.state_dict()

    stock("trained", 2, False)
    arguments = training.arguments("trained", max_steps=4, lr_scheduler_type="constant")
    own = {"model": tiny("llama"), "arguments": arguments, "dataset": dataset}
    there, back = blocks(MOVING, "The stock Trainer")
    exec(there, own)
    arguments.max_steps = 6
    exec(back, own)
    assert_same(stock("stock", 8, True), stock("unbroken", 8, False))


@pytest.mark.usefixtures("here")
def test_the_commands_for_after_training():
    """The page suite starts `ui`."""
    page = DOCS / "after-training.md"
    run_here(page, None, {})
    for words in commands(page, "tiepoint"):
        if words[1] != "ui":
            command(sys.executable, "-m", *words)
    assert transformers.AutoModelForCausalLM.from_pretrained("release").dtype == torch.bfloat16


def test_making_room_on_a_full_disk(finished_loop):
    for words in commands(TROUBLE, "tiepoint", "The disk is full"):
        command(*["." if word == "/shared/runs" else word for word in words])
    assert [one.stripped for one in tiepoint.open("checkpoints").list()] == [True, False]


def test_every_example_of_these_pages_is_in_a_section_that_a_test_runs():
    tested = {
        YOUR_FRAMEWORK: ["The transformers Trainer", "accelerate"],
        # The jax suite runs the last.
        MOVING: ["PyTorch's distributed checkpoint", "The stock Trainer", "Orbax"],
    }
    for page, sections in tested.items():
        assert blocks(page) == [block for section in sections for block in blocks(page, section)]


def test_the_task_pages_can_be_read_in_one_sitting():
    assert sum(len(page.read_text().split()) for page in TASK_PAGES) < 8000


def test_the_commands_for_working_with_a_run(tmp_path, monkeypatch):
    """A folder stands for the bucket here. The s3 suite makes the same copies to MinIO."""
    monkeypatch.chdir(tmp_path)
    page = REFERENCE / "runs.md"
    exec(blocks(page)[0], readers_own_objects())
    for words in commands(page, "tiepoint"):
        words = [word.replace("s3://", "") for word in words]
        if "--follow" not in words:
            command(*words)
            continue
        with subprocess.Popen(words) as mirror:
            try:
                wait_until(lambda: len(tiepoint.open("bucket/mirror").list()) == 2)
            finally:
                mirror.terminate()
        assert mirror.returncode == 0
    assert tiepoint.open("bucket/backup").latest().name == "step-2"
    assert {info.name for info in tiepoint.open("run").list()} == {"step-1", "step-2", "best"}


def anchors_of(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-").lower() for heading in headings]


def test_the_manuals_links_lead_somewhere():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
            linked = page.parent / path if path else page
            if not linked.exists() or (anchor and anchor not in anchors_of(linked)):
                broken.append(f"{page.relative_to(ROOT)}: {path}#{anchor}")
    assert not broken, "\n".join(broken)


def test_the_manual_names_everything_that_is_public():
    manual = "".join(page.read_text() for page in DOCS.rglob("*.md"))
    classes = (tiepoint.Checkpointer, tiepoint.Reader, tiepoint.Shard)
    methods = [name for cls in classes for name in dir(cls) if callable(getattr(cls, name))]
    fields = [*tiepoint.Info.__annotations__, *tiepoint.Loaded.__annotations__]
    for name in [*tiepoint.__all__, *methods, *fields]:
        assert name.startswith("_") or re.search(rf"[`.]{name}\b", manual), name
