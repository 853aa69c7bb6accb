"""Launched Trainer jobs whose models the stock Trainer cannot save."""

import os
import socket
from pathlib import Path

import pytest
import torch

import tiepoint
import training
from checks import assert_same, weights
from ranks import command

TESTS = Path(__file__).parents[1]
TIES = {
    "wrapper": [
        {"model.lm_head.bias", "model.lm_head.decoder.bias"},
        {"model.roberta.embeddings.word_embeddings.weight", "model.lm_head.decoder.weight"},
    ],
    "module": [
        {
            "transformer.wte.weight",
            "single_discrete_encoder.weight",
            "multi_discrete_encoder.0.weight",
        }
    ],
}
TIES["parameter"] = TIES["module"]


def launch(package, kind, *words, check=True):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    # accelerate starts several processes through torchrun only when it is told of GPUs.
    launcher = ["accelerate", "launch", "--multi_gpu", "--num_processes=2", "--num_machines=1"]
    address = ["--main_process_ip=127.0.0.1", f"--main_process_port={port}"]
    environment = os.environ | {"PYTHONPATH": f"{TESTS}:{os.environ['PYTHONPATH']}"}
    script = TESTS / "jobs" / "trainer_job.py"
    return command(*launcher, *address, script, package, kind, *words, check=check, env=environment)


@pytest.mark.parametrize("kind", TIES)
def test_the_stock_trainer_cannot_save_it(kind, tmp_path):
    result = launch("transformers", kind, tmp_path, check=False)
    assert result.returncode != 0
    assert "share memory" in result.stderr or "shared tensors" in result.stderr, result.stderr


@pytest.mark.parametrize("sharding", [[], ["--fsdp"]], ids=["ddp", "fsdp2"])
@pytest.mark.parametrize("kind", TIES)
def test_a_killed_job_ends_as_one_that_never_stopped(kind, sharding, tmp_path):
    straight, stopped = tmp_path / "straight", tmp_path / "stopped"
    launch("tiepoint.transformers", kind, straight, *sharding)
    killed = launch("tiepoint.transformers", kind, stopped, *sharding, "--kill-at=5", check=False)
    assert "SIGKILL" in killed.stderr, killed.stderr
    info = tiepoint.open(stopped).latest()
    assert (info.name, info.world_size) == ("checkpoint-4", 2)
    assert sorted(map(set, info.ties), key=sorted) == sorted(TIES[kind], key=sorted)

    launch("tiepoint.transformers", kind, stopped, *sharding, "--resume", "--seed=1")
    assert tiepoint.open(stopped).list()[1].id == info.id, "it began again"
    final = torch.load(straight / "final.pt")
    assert_same(torch.load(stopped / "final.pt"), final)
    if kind != "wrapper":
        model_class = type(training.build(kind, 0))
        for folder in (stopped, stopped / "checkpoint-8"):
            assert_same(weights(model_class.from_pretrained(folder)), final)
