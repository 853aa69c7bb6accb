"""The examples, and those in the manual, run as they are written."""

import re
import subprocess

import pytest
import torch

import tiepoint
import training
from manual import FRAMEWORKS, ROOT, blocks, commands, run_examples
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


PAGES = [
    page
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
    if blocks(page) and page != FRAMEWORKS
]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore:'pin_memory'")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
@pytest.mark.usefixtures("forget_the_accelerator")
def test_the_python_on_a_page_runs(page):
    own = readers_own_objects()
    if "ckpt.steps(200" in page.read_text():
        # Each epoch starts new workers.
        own["dataset"] = training.examples(2000)
    assert run_examples(page, **own)


def test_the_commands_for_working_with_a_run(tmp_path, monkeypatch):
    """A folder stands for the bucket here. The s3 suite makes the same copies to MinIO."""
    monkeypatch.chdir(tmp_path)
    page = ROOT / "docs" / "runs.md"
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


def test_the_manuals_links_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
            linked = page.parent / path if path else page
            assert linked.exists(), f"{page.name}: {path}"
            if anchor:
                headings = re.findall(r"^#+ (.+)", linked.read_text(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", h).replace(" ", "-").lower() for h in headings]
                assert anchor in anchors, f"{page.name}: {path}#{anchor}"


def test_the_manual_names_everything_that_is_public():
    manual = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    classes = (tiepoint.Checkpointer, tiepoint.Reader, tiepoint.Shard)
    methods = [name for cls in classes for name in dir(cls) if callable(getattr(cls, name))]
    fields = [*tiepoint.Info.__annotations__, *tiepoint.Loaded.__annotations__]
    for name in [*tiepoint.__all__, *methods, *fields]:
        assert name.startswith("_") or re.search(rf"[`.]{name}\b", manual), name
