"""Published models are fine-tuned on two ranks, resumed on three, and opened by from_pretrained."""

import hashlib

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import tiepoint
from checks import bits
from models import from_pretrained
from ranks import in_processes
from trained import assert_is_mean

MODELS = {
    "openai-community/gpt2": transformers.GPT2LMHeadModel,
    "FacebookAI/roberta-base": transformers.RobertaForMaskedLM,
}
TEXT = "A checkpoint holds weeks of compute, so every byte of it is checked."


def sharded(model):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in list(model.modules()):
        if type(module).__name__ in ("GPT2Block", "RobertaLayer"):
            fully_shard(module, mesh=mesh)
    fully_shard(model, mesh=mesh)
    assert all(isinstance(parameter, DTensor) for parameter in model.parameters())
    return model.eval(), torch.optim.AdamW(model.parameters(), lr=2e-5)


def digests(tensors):
    def digest(tensor):
        whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
        return hashlib.sha256(bits(whole)).hexdigest()

    return {name: digest(tensor) for name, tensor in tensors.items()}


def everything(model, optimizer):
    states = optimizer.state_dict()["state"].items()
    slots = {(index, key): value for index, state in states for key, value in state.items()}
    return digests(model.state_dict() | slots)


def step(model, optimizer, batch):
    loss = model(batch, labels=batch).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def fine_tune(name, folder, batch):
    model, optimizer = sharded(MODELS[name].from_pretrained(name))
    losses = [step(model, optimizer, batch) for _ in range(3)]
    with tiepoint.Checkpointer(folder) as ckpt:
        ckpt.save("step-3", model, optimizer=optimizer, step=3)
    saved = everything(model, optimizer)
    return saved, losses + [step(model, optimizer, batch) for _ in range(2)]


def resume(name, folder, batch):
    config = transformers.AutoConfig.from_pretrained(folder / "step-3")
    model, optimizer = sharded(MODELS[name](config))
    with tiepoint.Checkpointer(folder, keep_last=1) as ckpt:
        ckpt.load("latest", model, optimizer=optimizer)
        loaded = everything(model, optimizer)
        losses = [step(model, optimizer, batch) for _ in range(2)]
        info = ckpt.save("step-5", model, step=5)
    with torch.no_grad():
        return loaded, losses, info, digests(model.state_dict()), model(batch).logits


@pytest.mark.parametrize("name", MODELS)
def test_fine_tuned_on_two_ranks_resumed_on_three_and_opened(name, folder):
    batch = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
    saved, expected_losses = in_processes(2, fine_tune, name, folder, batch, timeout=900)[0]
    assert expected_losses[4] < expected_losses[0]
    loaded, losses, info, final, logits = in_processes(3, resume, name, folder, batch)[0]
    assert loaded == saved
    # Gradients are averaged over another number of ranks, which rounds differently.
    assert losses == pytest.approx(expected_losses[3:], rel=1e-3, abs=1e-5)

    opened = from_pretrained(MODELS[name], info.path)
    assert digests(opened.state_dict()) == final
    assert opened.get_output_embeddings().weight is opened.get_input_embeddings().weight
    with torch.no_grad():
        torch.testing.assert_close(opened(batch).logits, logits, atol=1e-3, rtol=1e-4)


def test_a_pipeline_runs_on_a_plain_loops_checkpoint(ckpt):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    chat = [{"role": "user", "content": "What is a checkpoint?"}]
    ours, theirs = (
        transformers.pipeline("text-generation", path)(chat, max_new_tokens=8, do_sample=False)
        for path in (ckpt.save("a", model, tokenizer=tokenizer).path, name)
    )
    assert ours == theirs and ours[0]["generated_text"][-1]["content"]


def test_an_average_of_a_fine_tuning_is_the_mean_and_is_served(folder):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    batch = tokenizer(TEXT, return_tensors="pt").input_ids
    optimizer, sources = torch.optim.SGD(model.parameters(), lr=0.003), []
    with tiepoint.Checkpointer(folder) as ckpt:
        for number in (1, 2, 3):
            step(model, optimizer, batch)
            ckpt.save(f"step-{number}", model, step=number, tokenizer=tokenizer)
            sources.append({key: one.clone() for key, one in model.state_dict().items()})
    assert digests(sources[0]) != digests(sources[2])

    served = transformers.pipeline(
        "text-generation", tiepoint.average(folder, folder / "mean", last=3).path
    )
    assert_is_mean(served.model.state_dict(), sources)
    assert served.model.lm_head.weight is served.model.get_input_embeddings().weight
    assert len(served(TEXT, max_new_tokens=4, do_sample=False)[0]["generated_text"]) > len(TEXT)
