import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlencode

import numpy as np
import pytest
from playwright.sync_api import expect

import tiepoint

JOB = Path(__file__).with_name("page_job.py")
HOSTILE = [
    "<img src=x onerror=alert(1)>",
    '"><script>alert(2)<',
    "<a href='https:example.org'>a&amp;b%{x}#?",
    "__proto__",
    "long" * 50,
]


def section(page, title):
    return page.locator("section").filter(has=page.get_by_role("heading", name=title, exact=True))


def fact(page, label):
    return page.locator(".fact").filter(has=page.get_by_text(label, exact=True))


def row(page, name):
    return page.get_by_role("row").filter(has=page.get_by_role("link", name=name, exact=True))


def job(run, last, *events):
    words = [sys.executable, JOB, run, str(last), *events]
    return subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def save(run, *names):
    with tiepoint.Checkpointer(run) as ckpt:
        for step, name in enumerate(names):
            ckpt.save(name, {"w": np.full(99_999, step + 1, np.float32)}, step=step)


@contextlib.contextmanager
def daemon(root):
    words = ["tiepointd", "--root", root, "--listen", "127.0.0.1:0"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield f"grpc://{process.stdout.readline().split()[-1]}"
        finally:
            process.terminate()


def test_a_live_run_with_a_rescue_and_a_rollback(page, look, serve, tmp_path):
    run = tmp_path / "runs" / "llama" / "lr-3e-4"
    save(tmp_path / "runs" / "baseline", "step-0", "step-1")
    with job(run, 120, "spike=91") as first:
        page.goto(serve(tmp_path / "runs"))
        page.get_by_role("link", name="llama/lr-3e-4").click()
        expect(row(page, "step-120")).to_be_visible()
    assert first.returncode == 0
    tiepoint.open(run).rollback("step-90")
    expect(row(page, "step-120")).to_contain_text("abandoned")
    expect(page.get_by_role("cell", name="Rolled back to step-90")).to_be_visible()
    expect(fact(page, "Resumes from")).to_contain_text("step-90")

    with job(run, 200, "kill=147") as killed:
        expect(row(page, "step-146")).to_contain_text("rescued")
    assert killed.returncode != 0
    with job(run, 200, "hold=149") as live:
        assert live.stdout.readline() == "holding\n"
        expect(fact(page, "Job")).to_contain_text("Training")
        expect(section(page, "Timeline").locator(".legendtext")).to_have_text(
            ["save", "abandoned", "rescue", "rollback"]
        )
        expect(section(page, "Metrics").locator("h3")).to_have_text(["loss", "learning_rate"])
        expect(row(page, "step-10")).to_contain_text("stripped")

        stats = section(page, "Tensor stats")
        stats.get_by_label("Checkpoints to read").select_option("All")
        stats.get_by_role("button", name="Read").click()
        expect(stats.get_by_role("row").nth(1)).to_contain_text("layers.2.attention.qkv.weight")
        expect(stats.locator(".scatterlayer .trace")).to_have_count(8)
        look("run")
        stats.get_by_role("checkbox").first.uncheck()
        expect(stats.locator(".scatterlayer .trace")).to_have_count(6)

        page.get_by_role("link", name="step-146", exact=True).click()
        expect(section(page, "Ties").get_by_role("row").nth(1)).to_have_text(
            re.compile("embed.*head")
        )
        expect(section(page, "Tensors").get_by_role("row").filter(has_text="tied")).to_have_count(1)
        look("checkpoint")
        page.get_by_role("link", name="Tiepoint", exact=True).click()
        expect(row(page, "llama/lr-3e-4")).to_contain_text("training")
        look("runs")
        live.stdin.close()
        expect(row(page, "llama/lr-3e-4")).to_contain_text("step-200")


def test_a_save_under_way_on_a_daemon(page, look, serve, tmp_path):
    save(tmp_path / "run", "first")
    with daemon(tmp_path) as address:
        page.goto(serve(address) + "#run=run")
        ranks = [
            tiepoint.Checkpointer(f"{address}/run", rank=rank, world_size=2, job_id="j")
            for rank in range(2)
        ]
        future = ranks[0].save_async("second", {"w": np.ones(3)})
        expect(section(page, "Saving second")).to_contain_text("waiting for rank 1")
        page.emulate_media(color_scheme="dark")
        look("saving")
        ranks[1].save("second", {})
        future.result()
        for rank in ranks:
            rank.close()
        expect(section(page, "Saving second")).to_be_hidden()
        row(page, "second").get_by_role("link").click()
        expect(section(page, "Tensors")).to_contain_text("F64")
        page.go_back()
    expect(page.get_by_role("alert")).to_be_visible()


def test_a_damaged_checkpoint_is_shown_as_damaged(page, look, serve, tmp_path):
    save(tmp_path, "short", "unreadable", "flipped", "no-table", "whole")
    os.truncate(tmp_path / "short/model.safetensors", 5)
    (tmp_path / "unreadable/tiepoint.json").write_text("{")
    (tmp_path / "no-table/state/table.pb").unlink()
    with open(tmp_path / "flipped/model.safetensors", "r+b") as file:
        file.seek(9999)
        file.write(b"x")
    page.goto(serve(tmp_path))
    expect(fact(page, "Checkpoints")).to_contain_text("3 damaged")
    causes = {"short": "has 5 bytes", "unreadable": "own checksum", "no-table": "is missing"}
    for name, cause in causes.items():
        expect(row(page, name)).to_contain_text("damaged")
        page.get_by_role("link", name=name).click()
        expect(page.locator("main .notice")).to_contain_text(cause)
        page.go_back()
    for name, verdict in {
        "whole": "Every byte is as it was saved",
        "flipped": "fails its checksum",
    }.items():
        page.get_by_role("link", name=name).click()
        page.get_by_role("button", name="Verify").click()
        expect(page.locator("main .notice")).to_contain_text(verdict)
        look("damaged")
        page.go_back()
    expect(row(page, "flipped")).to_contain_text("damaged")
    page.get_by_role("button", name="Read").click()
    expect(section(page, "Tensor stats")).to_contain_text("Passed over 3 damaged")


@pytest.mark.filterwarnings("ignore::tiepoint.CheckpointWarning")
def test_hostile_names_stay_text(page, look, serve, tmp_path):
    run, shared = HOSTILE[2], np.ones(3, np.float32)
    with tiepoint.Checkpointer(tmp_path / run) as ckpt:
        for step, name in enumerate(HOSTILE):
            model = dict.fromkeys(HOSTILE[:3], shared * (step + 1)) | dict.fromkeys(
                ["a\u202eb", *HOSTILE[3:]], shared
            )
            metrics = dict.fromkeys(HOSTILE, step) | {"loss": [np.nan, np.inf, 1][step % 3]}
            ckpt.save(name, model, step=step, metrics=metrics, files={HOSTILE[0]: "text"})
        ckpt.rollback(HOSTILE[2])
    page.goto(serve(tmp_path))
    page.get_by_role("link", name=run).click()
    page.get_by_role("button", name="Read").click()
    stats = section(page, "Tensor stats")
    expect(stats.get_by_role("cell", name=HOSTILE[0], exact=True)).to_be_visible()
    timeline = section(page, "Timeline").locator(".js-plotly-plot")
    timeline.evaluate("plot => Plotly.Fx.hover(plot, [{curveNumber: 2, pointNumber: 2}])")
    expect(timeline.locator(".hovertext")).to_contain_text(run)
    look("hostile")
    assert page.locator("main :is(img, script, svg a)").count() == 0
    for name in HOSTILE:
        page.get_by_role("link", name=name, exact=True).click()
        expect(page.get_by_role("heading", name=name, exact=True)).to_be_visible()
        expect(section(page, "Ties")).to_contain_text("a\\u{202e}b")
        expect(section(page, "Files")).to_contain_text(HOSTILE[0])
        assert page.locator("main :is(img, script)").count() == 0
        look("hostile-checkpoint")
        page.go_back()


def test_a_large_run_gives_the_browser_only_a_page_at_a_time(page, look, serve, tmp_path):
    """Its speed is in the figures that it prints, which `-s` shows."""
    with tiepoint.Checkpointer(tmp_path) as ckpt:
        for step in range(999):
            ckpt.save(
                f"step-{step}",
                {"w": np.full(1, step + 1.0)},
                step=step,
                metrics={"loss": 1 / (step + 9)},
            )
        values = np.arange(100_000, dtype=np.float32)
        ckpt.save(
            "step-999", {f"experts.{i}.weight": values[i : i + 1] for i in range(100_000)}, step=999
        )

    @contextlib.contextmanager
    def timed(what):
        start = page.evaluate("Date.now()")
        yield
        print(f"{what}: {page.evaluate('Date.now()') - start} ms")
        assert page.get_by_role("row").count() < 120

    url = serve(tmp_path)
    with timed("the run"):
        page.goto(url)
        page.locator(".point").first.wait_for()
    expect(section(page, "Checkpoints")).to_contain_text("of 1,000")
    with timed("the stats of the last ten"):
        page.get_by_role("button", name="Read").click()
        page.get_by_text("Read 100,001 tensors in 10").wait_for()
    look("large")
    with timed("the checkpoint"):
        page.get_by_role("link", name="step-999").click()
        page.get_by_text("of 100,000").wait_for()
    with timed("the next page"):
        page.get_by_role("button", name="Next").click()
        page.get_by_text(re.compile("101.200 of")).wait_for()
    with timed("a search"):
        page.get_by_role("searchbox").fill(".99999.")
        page.get_by_text("experts.99999.weight").wait_for()
    page.goto(f"{url}#{urlencode({'run': '.'})}")
    page.get_by_label("Checkpoints to read").select_option("All")
    page.get_by_role("button", name="Read").click()
    expect(section(page, "Tensor stats")).to_contain_text("more than the limit")
