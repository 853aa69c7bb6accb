"""What a user is told of a run: timings, the log, progress, and the command's output."""

import contextlib
import io
import json
import logging
import os
import pty
import subprocess
import sys
import time
from unittest import mock

import huggingface_hub
import numpy as np
import pytest
import torch

import tiepoint
from models import tiny, tokens
from ranks import command, on_threads
from tiepoint import _reporting
from trainers import trained, trainer


def test_a_save_says_where_its_time_went(target):
    def body(ckpt):
        time.sleep(0.3 * ckpt.rank)
        info = ckpt.save("a", {"w": np.ones(1000)})
        return info, ckpt.save_async("b", {"w": np.ones(1000)}).result()

    info, later = on_threads(target, 2, body)[0]
    spent = info.timings
    assert spent.blocked >= spent.waiting + spent.writing + spent.committing
    assert min(spent.waiting, spent.writing, spent.committing, later.timings.blocked) > 0
    assert (spent.bytes, spent.writers) == (info.size, 1)
    listed = tiepoint.open(target).list()[0]
    assert listed == info and listed.timings is None


def test_the_log_has_each_save_load_and_prune(target, caplog):
    caplog.set_level(logging.INFO, "tiepoint")
    with tiepoint.Checkpointer(target, keep_last=1) as ckpt:
        ckpt.save("a", {"w": np.ones(2)})
        ckpt.save_async("b", {"w": np.ones(2)}).result()
        ckpt.load()
    verbs = sorted(record.getMessage().split()[0] for record in caplog.records)
    assert verbs == ["loaded", "pruned", "saved", "saved"]
    assert caplog.records[0].checkpoint["name"] == "a"


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_long_call_shows_a_bar_on_a_terminal(ckpt, monkeypatch, is_terminal):
    ckpt.save("a", {"w": torch.zeros(1).expand(200 << 20)})
    monkeypatch.setattr(_reporting, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(sys, "stderr", screen := io.StringIO())
    screen.isatty = lambda: is_terminal
    ckpt.load("a")
    assert ("loading 'a'" in screen.getvalue()) == is_terminal
    ckpt.delete("a")


def test_a_job_without_a_daemon_shows_its_save(folder):
    def body(ckpt):
        deadline, shown = time.monotonic() + 30, []
        while ckpt.rank == 1 and not shown and time.monotonic() < deadline:
            shown = json.loads(command("tiepoint", "--json", "status", folder).stdout)
            time.sleep(0.1)
        ckpt.save("a", {})
        return shown

    (shown,) = on_threads(folder, 2, body)[1]
    assert (shown["name"], shown["missing_ranks"]) == ("a", [1])
    assert command("tiepoint", "status", folder).stdout == "no save is under way\n"


def on_a_terminal(*words):
    ours, theirs = pty.openpty()
    with subprocess.Popen(["tiepoint", *words], stdout=theirs):
        os.close(theirs)
        text = b""
        with contextlib.suppress(OSError):
            while more := os.read(ours, 4096):
                text += more
    os.close(ours)
    return text.decode()


def test_show_and_diff_fold_on_a_terminal(ckpt, folder):
    model = tiny("llama", num_hidden_layers=6)
    optimizer = torch.optim.AdamW(model.parameters())
    for name in "ab":
        model(tokens(0), labels=tokens(0)).loss.backward()
        optimizer.step()
        ckpt.save(name, model, optimizer=optimizer)
    for words in (["show", folder / "a"], ["diff", folder / "a", folder / "b"]):
        whole, folded = command("tiepoint", *words, check=False).stdout, on_a_terminal(*words)
        assert on_a_terminal(*words, "--all").splitlines() == whole.splitlines()
        assert "model.layers.*.mlp.up_proj.weight (6)" in folded and "/*/exp_avg (" in folded
        assert folded.count("\n") < whole.count("\n") / 4
        only = command("tiepoint", *words, "--only", "model.layers.3.*", check=False).stdout
        assert only.count("model.layers.") == only.count("model.layers.3.") == 9
        assert "matches no" in command("tiepoint", *words, "--only=x", check=False).stderr


def test_the_command_as_people_type_it(ckpt, folder):
    def error(*words):
        result = command("tiepoint", *words, check=False)
        assert result.returncode == 2
        return result.stderr

    info = ckpt.save("a", {}, metrics={"loss": 0.123456})
    for program in ("tiepoint", "tiepointd"):
        assert command(program, "--version").stdout == f"{program} {tiepoint.__version__}\n"
    assert "did you mean `verify`" in error("verfiy", folder)
    assert "did you mean `ls`" in error("list", folder)
    assert "--help lists them" in error("frobnicate")
    assert f"'{folder}/latest'" in error("show", folder)
    assert "loss=0.1235" in command("tiepoint", "ls", folder).stdout
    assert command("tiepoint", "path", folder / "latest").stdout == info.path + "\n"


@pytest.mark.usefixtures("forget_the_accelerator")
@pytest.mark.parametrize("asynchronous", [False, True])
def test_the_trainer_logs_the_timings(folder, asynchronous):
    trained(one := trainer(folder, given={"checkpointer": {"asynchronous": asynchronous}}))
    assert one.state.log_history[-1]["checkpoint_bytes"] == tiepoint.open(folder).latest().size


@pytest.mark.usefixtures("forget_the_accelerator")
def test_nothing_private_is_pushed_to_the_hub(folder):
    trained(one := trainer(folder, max_steps=2))
    one.hub_model_id, one.push_in_progress = "nobody/model", None
    with (
        mock.patch.object(huggingface_hub.HfApi, "upload_folder") as upload,
        mock.patch.object(one, "create_model_card"),
    ):
        one.push_to_hub()
    paths = [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]
    patterns = upload.call_args.kwargs["ignore_patterns"]
    sent = list(huggingface_hub.utils.filter_repo_objects(paths, ignore_patterns=patterns))
    assert "model.safetensors" in sent and any(path.startswith(".tiepoint/") for path in paths)
    assert not [path for path in sent if "tiepoint" in path]
