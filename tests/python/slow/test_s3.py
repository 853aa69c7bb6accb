"""The package and the programs on the S3 server that TIEPOINT_TEST_S3 names."""

import json
import os
import subprocess
import uuid
from pathlib import Path

import fsspec
import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import tiepoint
from copies import assert_travels
from ranks import command, in_processes, torchrun
from trained import (
    assert_all_four_work,
    assert_killed_strips_leave_it_whole_or_stripped,
    assert_mirror_follows_strips,
)

EXAMPLE = Path(__file__).parents[3] / "examples" / "train_fsdp2.py"


@pytest.fixture
def run():
    return f"{os.environ['TIEPOINT_TEST_S3']}/{uuid.uuid4().hex}/é run+1"


def test_the_example_resumes_on_other_ranks_prunes_and_downloads(run, tmp_path):
    assert torchrun(3, EXAMPLE, run, "--kill-in=14", check=False).returncode != 0
    assert torchrun(2, EXAMPLE, run).stdout.startswith("step 14 on 2 ranks")

    store = fsspec.filesystem("s3")
    assert {Path(key).name for key in store.ls(run)} == {".tiepoint", "step-15", "step-20"}
    store.get(f"{run}/step-20", str(tmp_path / "copy"), recursive=True)
    downloaded = AutoModelForCausalLM.from_pretrained(tmp_path / "copy").state_dict()
    torch.testing.assert_close(downloaded, tiepoint.open(run).load().model, rtol=0, atol=0)
    command("tiepoint", "verify", tmp_path / "copy")


def test_a_checkpoint_goes_from_a_folder_to_the_store_to_a_daemon_and_back(run, served, tmp_path):
    assert_travels(tmp_path / "first", run, served, tmp_path / "back")


def drift_in_mid_job(run):
    with tiepoint.Checkpointer(run) as ckpt:
        model = torch.nn.Module()
        model.register_buffer("running_mean", torch.ones(3 << 20))
        ckpt.save("equal", model)
        model.running_mean[-1] += ckpt.rank
        ckpt.save("drifted", model)
        model.running_mean.zero_()
        ckpt.load("drifted", model)
        return model.running_mean[-2:].tolist()


def test_a_drift_that_begins_in_mid_job_is_saved_by_a_second_pass(run):
    assert in_processes(3, drift_in_mid_job, run) == [[1, 1], [1, 2], [1, 3]]
    command("tiepoint", "verify", f"{run}/drifted")
    assert not fsspec.filesystem("s3").find(f"{run}/.tiepoint/staging")


def test_a_mirror_in_the_store_prunes_its_copies(ckpt, folder, run):
    copies = tiepoint.mirror(folder, run, keep_last=1)
    for name in "abc":
        ckpt.save(name, {"w": np.ones(3 << 20)})
        assert next(copies).name == name
    assert [info.name for info in tiepoint.open(run).list()] == ["c"]


@pytest.mark.filterwarnings("ignore:.*in the mirror cannot be overwritten")
def test_a_mirror_in_the_store_outlasts_a_name_that_is_saved_again(ckpt, folder, run):
    names = []
    for step in range(1, 5):
        ckpt.save("last", {"w": np.full(3, step)}, overwrite=True)
        names.append(next(tiepoint.mirror(folder, run, keep_last=2)).name)
        assert tiepoint.open(run).load().model["w"][0] == step
    assert names == ["last", "last-commit-2", "last-commit-3", "last"]


def test_the_command_manages_a_run(run):
    with tiepoint.Checkpointer(run) as ckpt:
        for name in "ab":
            ckpt.save(name, {"w": np.ones(3)})
    command("tiepoint", "pin", f"{run}/a")
    assert "pinned" in command("tiepoint", "rm", f"{run}/a", check=False).stderr
    command("tiepoint", "verify", f"{run}/latest")
    command("tiepoint", "rm", f"{run}/latest")
    assert [
        item["name"] for item in json.loads(command("tiepoint", "ls", "--json", run).stdout)
    ] == ["a"]


@pytest.mark.parametrize(
    ("setting", "phrase"),
    [
        ({"AWS_SECRET_ACCESS_KEY": "wrong"}, "SignatureDoesNotMatch); check the AWS credentials"),
        ({"AWS_ACCESS_KEY_ID": "nobody"}, "InvalidAccessKeyId); check the AWS credentials"),
        ({"BUCKET": "s3://no-such-bucket/run"}, "NoSuchBucket"),
    ],
)
def test_what_is_wrong_with_the_store_is_named(run, setting, phrase):
    run = setting.get("BUCKET", run)
    join = "import sys, tiepoint; tiepoint.Checkpointer(sys.argv[1])"
    for program in (
        ["tiepointd", "--listen=127.0.0.1:0", "--root"],
        ["tiepoint", "ls"],
        ["python", "-c", join],
    ):
        result = command(*program, run, check=False, env=os.environ | setting, timeout=60)
        assert result.returncode == 1 and phrase in result.stderr and run in result.stderr


def test_a_rank_without_credentials_saves_and_loads_through_the_daemon(run):
    daemon = ["tiepointd", "--listen=127.0.0.1:0", "--root", run]
    with subprocess.Popen(daemon, stdout=subprocess.PIPE, text=True) as process:
        try:
            target = f"grpc://{process.stdout.readline().split()[-1]}/run"
            job = Path(__file__).parents[1] / "jobs" / "numpy_job.py"
            command("python", job, target, 1, env=os.environ | {"AWS_ACCESS_KEY_ID": "nobody"})
        finally:
            process.terminate()
    assert tiepoint.open(f"{run}/run").latest().name == "second"


def test_average_strip_stats_and_the_overview(run):
    assert_all_four_work(run)
    assert "total of 1 run" in command("tiepoint", "ls", run.rpartition("/")[0]).stdout


def test_a_mirror_in_the_store_follows_a_strip(run, tmp_path):
    assert_mirror_follows_strips(tmp_path, run)


def test_a_killed_strip_leaves_it_whole_or_stripped(run):
    def state_files(name):
        keys = fsspec.filesystem("s3").ls(f"{run}/{name}/state", refresh=True)
        return sorted(Path(key).name for key in keys)

    assert_killed_strips_leave_it_whole_or_stripped(run, 12, state_files)
