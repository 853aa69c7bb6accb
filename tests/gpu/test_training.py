"""Whole training loops, and the pilot."""

import signal
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from on_gpu import assert_bits, bits, stand_in, start, stored, values_in
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import tiepoint


@pytest.fixture
def group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    backend = "gloo" if stand_in else "cpu:gloo,cuda:nccl"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def sharded_training(ckpt, *, saves):
    """Yields after each step, with all that can be saved."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)).to("cuda")
    mesh = init_device_mesh("cuda", (1,))
    for module in (model[0], model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    scaler = torch.amp.GradScaler("cuda", growth_interval=2)
    state = {"model": model, "optimizer": optimizer, "extra": {"scaler": scaler}}
    if saves:
        ckpt.prepare(**state)
    for step in range(6):
        # One step overflows, and is skipped.
        batch = torch.randn(64, 64, device="cuda") * (torch.inf if step == 3 else 1)
        scaler.scale(model(batch).square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        if saves:
            ckpt.save_async(str(step), **state, overlap=True)
        yield state


@pytest.mark.usefixtures("group")
@pytest.mark.parametrize("way", ["overlap", "rescue-overlap"])
def test_fsdp2_with_fused_adam_and_a_scaler(ckpt, way):
    def contents(state):
        tensors = dict(state["model"].state_dict())
        for index, entries in state["optimizer"].state_dict()["state"].items():
            tensors |= {f"{index}.{key}": value for key, value in entries.items()}
        tensors["scale"] = torch.tensor(state["extra"]["scaler"].get_scale())
        return {name: bits(tensor) for name, tensor in tensors.items()}

    expected = [contents(state) for state in sharded_training(ckpt, saves=False)]
    *_, state = sharded_training(ckpt, saves=True)
    assert_bits(contents(state), expected[-1])
    for step, tensors in enumerate(expected):
        ckpt.load(str(step), **state)
        assert_bits(contents(state), tensors)


def test_hooks_get_their_tensors_on_the_device(ckpt):
    def blend(module, state, *_):
        state["weight"] = (state["weight"] + module.weight.detach()) / 2

    saved, fresh = (nn.Linear(64, 64).to("cuda") for _ in range(2))
    expected = {"weight": (saved.weight + fresh.weight) / 2, "bias": saved.bias}
    ckpt.save("a", saved)
    fresh.register_load_state_dict_pre_hook(blend)
    ckpt.load("a", fresh)
    assert_bits(fresh.state_dict(), expected)


@pytest.mark.filterwarnings("ignore:.*fork", "ignore:This DataLoader")
@pytest.mark.parametrize("way", ["overlap", "rescue-overlap"])
def test_a_data_loader_forks_during_a_save(ckpt, way):
    state = {f"w{i}": torch.randn(1 << 20, device="cuda") for i in range(8)}
    loader = torch.utils.data.DataLoader(
        range(64), 8, num_workers=2, pin_memory=True, multiprocessing_context="fork"
    )
    for name in "ab":
        start(ckpt, way, name, state)
        assert sum(int(batch.sum()) for batch in loader) == 2016
        assert_bits(stored(ckpt, name), state)
        state["w0"] += 1


KILLED = """
import os, signal, sys, torch, tiepoint

last = torch.cuda.device_count() - 1
weight = torch.zeros(8 << 20, device=f"cuda:{last}")
weight.grad = torch.full_like(weight, -1)
state = {"model": {"w": weight}, "optimizer": torch.optim.SGD([weight], lr=1)}
torch.cuda.set_device(last)
ckpt = tiepoint.Checkpointer(sys.argv[1], rescue=True)
ckpt.prepare(**state)
for step in range(1, 6):
    state["optimizer"].step()
    take = ckpt.save_async if step == 2 else ckpt.snapshot
    take(f"step-{step}", **state, step=step, overlap=True)
state["optimizer"].step()
ckpt.snapshot("step-6", **state, step=6)
assert not any(map(torch._C._cuda_hasPrimaryContext, range(last))), "a context on another's GPU"
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_the_last_snapshot_outlives_a_kill(folder):
    ended = subprocess.run([sys.executable, "-c", KILLED, folder], timeout=120)
    assert ended.returncode == -signal.SIGKILL
    with tiepoint.Checkpointer(folder, timeout=60) as ckpt:
        latest = ckpt.latest()
    assert (latest.step, latest.rescued) == (6, True)
    assert values_in(folder, latest) == {6}


class Crash(Exception):
    pass


def trained(folder, precision, options, crash_at=None, resume=False):
    import transformers

    from tiepoint.transformers import Trainer

    class Crashing(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == crash_at:
                raise Crash

    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=32,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        attn_implementation="eager",
    )
    data = [{"input_ids": row, "labels": row} for row in torch.randint(32, (16, 8))]
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=5,
        save_steps=2,
        per_device_train_batch_size=2,
        learning_rate=0.01,
        report_to=[],
        disable_tqdm=True,
        **({precision: True} if precision else {}),
    )
    arguments._n_gpu = 1
    model = transformers.LlamaForCausalLM(config)
    trainer = Trainer(
        model, arguments, train_dataset=data, callbacks=[Crashing()], checkpointer=options
    )
    trainer.train(resume_from_checkpoint=resume)
    assert model.device.type == "cuda"
    return model.state_dict()


@pytest.mark.parametrize(
    ("precision", "options", "resumes_at"),
    [
        ("bf16", {"rescue": True, "overlap": True}, 3),
        pytest.param("fp16", {"overlap": True}, 2, marks=pytest.mark.slow),
        pytest.param(None, {}, 2, marks=pytest.mark.slow),
    ],
)
def test_the_trainer_resumes_bit_for_bit(folder, precision, options, resumes_at):
    expected = trained(folder / "unbroken", precision, {})
    with pytest.raises(Crash):
        trained(folder / "broken", precision, options, crash_at=3)
    with tiepoint.Checkpointer(folder / "broken") as ckpt:
        assert ckpt.latest().step == resumes_at
    assert_bits(trained(folder / "broken", precision, options, resume=True), expected)


def test_the_pilot_passes(tmp_path):
    command = [sys.executable, "-m", "tiepoint.pilot", tmp_path, "--gigabytes", "0.0005"]
    report = subprocess.check_output(command, text=True, timeout=300)
    assert "DCP's pinned stager" in report and report.endswith("bit for bit.\n")
