"""A vLLM server loads from a run that is being trained, with transformers as the control."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest
import requests
import torch
import transformers

import tiepoint
from manual import FRAMEWORKS, run_examples
from models import tokenizer

SIZES = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.05,
}
CONFIGS = {
    "dense": transformers.LlamaConfig(**SIZES, tie_word_embeddings=True),
    "mixture": transformers.MixtralConfig(**SIZES, num_local_experts=4),
}
PROMPT = torch.arange(3, 40)


class Training:
    def __init__(self, kind, ckpt):
        torch.manual_seed(0)
        self.model = transformers.AutoModelForCausalLM.from_config(CONFIGS[kind])
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.002)
        self.ckpt = ckpt

    def step(self, name):
        self.model(PROMPT[None], labels=PROMPT[None]).loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        options = {"dtype": torch.bfloat16, "tokenizer": tokenizer()}
        return self.ckpt.save(name, self.model, optimizer=self.optimizer, **options)

    def distance_to(self, served):
        """The mean one between the log-probabilities of the prompt's tokens."""
        logits = self.model(PROMPT[None]).logits[0, :-1]
        own = logits.log_softmax(-1).gather(1, PROMPT[1:, None]).flatten()
        return float((own.detach() - torch.tensor(served)).abs().mean())


class Server:
    def __init__(self, url):
        self.url = url

    def log_probabilities(self):
        asked = {"prompt": PROMPT.tolist(), "max_tokens": 1, "prompt_logprobs": 0}
        (choice,) = requests.post(f"{self.url}/v1/completions", json=asked).json()["choices"]
        return [next(iter(token.values()))["logprob"] for token in choice["prompt_logprobs"][1:]]

    def update(self, checkpoint):
        """With the manual's own function."""
        manual = {"server": self.url, "checkpoint": str(checkpoint)}
        run_examples(FRAMEWORKS, "vLLM", **manual)

    def refusal(self, checkpoint):
        with pytest.raises(requests.HTTPError) as error:
            self.update(checkpoint)
        return error.value.response.text


@contextlib.contextmanager
def serving(model, log, *options):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = f"--host 127.0.0.1 --port {port} --enforce-eager --max-model-len 128"
    words += " --kv-cache-memory-bytes 50000000 --gpu-memory-utilization 0.1 --load-format tiepoint"
    updates = ["--weight-transfer-config", '{"backend": "tiepoint"}']
    with (
        log.open("w") as output,
        subprocess.Popen(
            ["vllm", "serve", model, *words.split(), *updates, *options],
            env=os.environ | {"VLLM_SERVER_DEV_MODE": "1"},
            stdout=output,
            stderr=output,
            start_new_session=True,
        ) as process,
    ):
        try:
            deadline = time.monotonic() + 400
            while "Application startup complete" not in log.read_text():
                assert process.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.5)
            yield Server(f"http://127.0.0.1:{port}")
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def flip_a_bit(info):
    path = Path(info.path, "model.safetensors")
    contents = bytearray(path.read_bytes())
    contents[-1] ^= 1
    path.write_bytes(contents)


@pytest.mark.parametrize(
    ("kind", "place", "workers"),
    [("dense", "folder", 1), ("mixture", "served", 1), ("dense", "s3", 2)],
)
def test_it_serves_a_live_run_and_takes_only_sound_updates(request, tmp_path, kind, place, workers):
    target = (
        f"{os.environ['TIEPOINT_TEST_S3']}/run" if place == "s3" else request.getfixturevalue(place)
    )
    with (
        tiepoint.Checkpointer(target, keep_last=2) as ckpt,
        tiepoint.Checkpointer(tmp_path / "bad") as bad,
    ):
        training = Training(kind, ckpt)
        first = training.step("step-1")
        model, options = first.path, ["--tensor-parallel-size", str(workers)]
        if place != "folder":
            model = tmp_path / "assets"
            CONFIGS[kind].architectures = [type(training.model).__name__]
            CONFIGS[kind].save_pretrained(model)
            tokenizer().save_pretrained(model)
            extra = json.dumps({"checkpoint": f"{target}/latest"})
            options += ["--dtype", "bfloat16", "--model-loader-extra-config", extra]
        with serving(model, tmp_path / "log", *options) as server:
            old = server.log_probabilities()
            assert training.distance_to(old) < 0.03
            training.step("step-2")
            assert training.distance_to(old) > 0.3
            server.update(f"{target}/latest")
            served = server.log_probabilities()
            assert training.distance_to(served) < 0.03

            training.ckpt = bad
            flip_a_bit(training.step("flipped"))
            assert "'model.norm.weight'" in server.refusal(tmp_path / "bad/flipped")
            assert "no checkpoint 'absent'" in server.refusal(f"{target}/absent")
            bad.save("other", {"model.norm.weight": torch.ones(3)})
            assert "not of the model that is served" in server.refusal(tmp_path / "bad/other")
            sound = training.model.model.norm.weight.detach().clone()
            training.model.model.norm.weight.data[0] = torch.nan
            with pytest.warns(tiepoint.CheckpointWarning):
                bad.save("nan", training.model)
            assert "had diverged" in server.refusal(tmp_path / "bad/nan")
            assert server.log_probabilities() == served

            training.model.model.norm.weight.data.copy_(sound)
            training.ckpt = ckpt
            server.update(f"{target}/{training.step('step-4').name}")
            assert training.distance_to(server.log_probabilities()) < 0.03
