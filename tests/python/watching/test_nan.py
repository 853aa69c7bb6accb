"""A save finds NaNs, and a run that diverges keeps its last good checkpoint."""

import json
import math

import pytest
import torch
import transformers
from hypothesis import given, strategies as st

import tiepoint
from manual import ROOT
from models import tiny
from ranks import command, on_threads
from tiepoint._core.dtypes import STORED_NAME
from trainers import names, trained, trainer

DTYPES = [
    getattr(torch, name)
    for name in STORED_NAME
    if name.startswith(("float8_", "float16", "bfloat16", "float32", "float64", "complex64"))
]


@given(
    dtype=st.sampled_from(DTYPES),
    place=st.tuples(st.integers(0, 299), st.integers(0, 698)),
    axis=st.integers(0, 1),
    transport=st.sampled_from(["auto", "grpc"]),
)
def test_a_single_nan_is_found(tmp_path_factory, dtype, place, axis, transport):
    clean = torch.ones(300, 699, dtype=torch.float64)
    broken = clean.clone()
    broken[place] = math.nan

    def save(ckpt):
        def shard(tensor):
            parts = tensor.to(dtype).tensor_split([101], axis)
            offset = [101 * ckpt.rank * (axis == a) for a in range(2)]
            return tiepoint.Shard(parts[ckpt.rank], tensor.shape, offset)

        return ckpt.save("a", {"clean": shard(clean)}, parts={"ema": {"w": shard(broken)}}).nan

    found = on_threads(tmp_path_factory.mktemp("nan"), 2, save, transport=transport)
    assert found == [["ema/w"]] * 2


@pytest.mark.parametrize("dtype", [d for d in DTYPES if d.itemsize <= 2], ids=str)
def test_exactly_what_pytorch_calls_a_nan_counts(ckpt, dtype):
    kind = torch.uint8 if dtype.itemsize == 1 else torch.int16
    every = torch.arange(256**dtype.itemsize).to(kind)
    is_nan = every.view(dtype).float().isnan()
    tensors = {
        str(n): bits.view(1).view(dtype).clone() for n, bits in enumerate(every[is_nan][::7])
    }
    info = ckpt.save("a", tensors | {"numbers": every[~is_nan].view(dtype)})
    assert tensors and info.nan == sorted(tensors)


def test_parameters_count_by_their_names_in_memory_and_nothing_else_does(ckpt, folder):
    model = tiny("mixtral")
    model.register_buffer("mask", torch.tensor([math.nan]))
    model.lm_head.weight.data[0, 0] = math.inf
    assert ckpt.save("clean", model, extra={"loss": torch.tensor(math.nan)}).nan == []
    name = "model.layers.1.mlp.experts.gate_up_proj"
    model.get_parameter(name).data[-1, -1, -1] = math.nan
    with pytest.warns(tiepoint.CheckpointWarning, match=f"saved a NaN.*'broken'.*{name}"):
        assert ckpt.save("broken", model).nan == ckpt.list()[-1].nan == [name]
    lines = command("tiepoint", "ls", folder).stdout.splitlines()
    assert ["NaN" in line for line in lines] == [False, False, True]
    shown = json.loads(command("tiepoint", "--json", "show", folder / "broken").stdout)
    assert shown["nan"] == [{"part": "", "name": name}]
    assert tiepoint.open(ROOT / "tests/formats/run-v1").latest().nan is None


def test_the_last_good_checkpoint_outlasts_a_divergence(folder):
    with tiepoint.Checkpointer(folder, keep_last=2) as ckpt:
        for step in range(1, 101):
            ckpt.save(f"step-{step}", {"w": torch.tensor([math.nan if step >= 3 else 1])})
        assert names(folder) == ["step-1", "step-2", "step-3", "step-100"]
        ckpt.save("mended", {"w": torch.ones(1)})
        assert names(folder) == ["step-2", "step-3", "step-100", "mended"]


@pytest.mark.usefixtures("forget_the_accelerator")
def test_the_trainers_limit_spares_it_too(folder):
    class Diverge(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, model, **_):
            if state.global_step == 2:
                model.lm_head.weight.data[0] = math.nan

    trained(trainer(folder, given={"callbacks": [Diverge()]}, save_total_limit=1))
    assert names(folder) == ["checkpoint-2", "checkpoint-4", "checkpoint-8"]
