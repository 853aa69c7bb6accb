import json
import math
import struct

import pytest
import torch

import tiepoint
from models import Tied, tiny, train
from programs import refused, run
from trained import as_json, train_run

FLOATS = [
    torch.float8_e4m3fn,
    torch.float8_e4m3fnuz,
    torch.float8_e5m2,
    torch.float8_e5m2fnuz,
    torch.float8_e8m0fnu,
    torch.float16,
    torch.bfloat16,
    torch.float32,
    torch.float64,
    torch.complex64,
]


def expected(tensor):
    sizes = (
        (tensor.to(torch.complex128) if tensor.is_complex() else tensor.double()).abs().flatten()
    )
    finite = sizes[sizes.isfinite()]
    largest = finite.max().item() if len(finite) else 0
    rms = (finite / largest).square().mean().sqrt().item() * largest if largest else 0
    return pytest.approx((rms, largest, len(sizes) - len(finite)), rel=1e-10, abs=0)


def assert_agree(rows, tensors):
    assert {row.name for row in rows} == set(tensors)
    for row in rows:
        assert (row.rms, row.largest, row.non_finite) == expected(tensors[row.name]), row


@pytest.mark.parametrize("dtype", FLOATS)
def test_it_agrees_with_pytorch(ckpt, dtype):
    torch.manual_seed(0)
    bits = torch.randint(256, (5_000_008,), dtype=torch.uint8)
    tensors = {
        "any bits": bits.view(dtype),
        "few bits": bits[:296].clone().view(dtype),
        "normal": torch.randn(1001, 3).to(dtype),
        "tiny": (torch.randn(99, dtype=torch.float64) * torch.finfo(dtype).tiny / 4).to(dtype),
        "scalar": torch.tensor(-2.0).to(dtype),
        "empty": torch.zeros(0).to(dtype),
        "nan": torch.full((70,), torch.nan).to(dtype),
    }
    info = ckpt.save("a", tensors | {"integers": torch.arange(3)})
    assert_agree(tiepoint.stats(info.path), tensors)


def test_four_bit_floats_go_by_their_table(ckpt):
    """PyTorch cannot convert them. The byte holds -6 and 0.5."""
    info = ckpt.save(
        "a", {"w": torch.full((5,), 0xF1, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)}
    )
    (row,) = tiepoint.stats(info.path)
    assert (row.rms, row.largest, row.non_finite) == (pytest.approx(math.sqrt(18.125)), 6, 0)


def test_it_has_the_names_in_memory_the_optimizer_and_each_tie_once(ckpt):
    model = tiny("mixtral", tie_word_embeddings=True)
    optimizer = torch.optim.Adam(model.parameters())
    train(model, optimizer, [1])
    info = ckpt.save("a", model, optimizer=optimizer)
    tensors = dict(model.named_parameters())
    for name, parameter in model.named_parameters():
        tensors |= {
            f"state/optimizer/#model/{name}/{key}": one
            for key, one in optimizer.state[parameter].items()
        }
    rows = tiepoint.stats(info.path)
    assert_agree(
        rows,
        {
            name: one
            for name, one in tensors.items()
            if one.dim() or any(r.name == name for r in rows)
        },
    )
    assert [row.name for row in tiepoint.stats(info.path, only="lm_head.*")] == ["lm_head.weight"]


def test_a_tensor_that_is_stored_transposed_or_cut_is_whole_here(ckpt):
    state = {"w": torch.randn(1200, 900), "v": torch.randn(6, 4)}
    info = ckpt.save(
        "a", state, names=lambda s: {"t": s["w"].T, "l": s["v"][:, :1], "r": s["v"][:, 1:]}
    )
    assert_agree(tiepoint.stats(info.path), state)


def spiked_run(target, plant):
    """Six steps of real training. `plant` is called before the save of the fourth."""
    model = Tied()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    with tiepoint.Checkpointer(target) as ckpt:
        for step in range(1, 7):
            train(model, optimizer, range(10 * step, 10 * step + 10))
            if step == 4:
                with torch.no_grad():
                    plant(model, optimizer)
            ckpt.save(f"step-{step}", model, optimizer=optimizer, step=step)


def test_a_planted_spike_comes_first(target):
    spiked_run(target, lambda model, _: model.unused[2, 1:2].fill_(300))
    for place in (target, f"{target}/step-4"):
        assert tiepoint.stats(place)[0].name == "unused"
        assert run("stats", place).stdout.splitlines()[1].startswith("unused ")
    rows = [row for row in tiepoint.stats(target, last=4) if row.name == "unused"]
    assert [(row.step, row.largest == 300) for row in rows] == [
        (3, False),
        (4, True),
        (5, True),
        (6, True),
    ]
    report = as_json("stats", target, "--only=unused")
    assert [one["step"] for one in report["checkpoints"]] == [1, 2, 3, 4, 5, 6]
    (series,) = report["tensors"]
    assert (series["at"], series["change"]) == ("step-4", pytest.approx(300 / series["largest"][0]))


def test_a_spike_in_the_optimizer_comes_first_too(folder):
    spiked_run(
        folder, lambda model, optimizer: optimizer.state[model.up.bias]["exp_avg_sq"].mul_(1e4)
    )
    assert tiepoint.stats(folder, last=4)[0].name == "state/optimizer/#model/up.bias/exp_avg_sq"


def test_a_weight_that_jumps_comes_before_the_state_that_it_inflates(folder):
    def spike(model, optimizer):
        model.up.weight.mul_(30)
        optimizer.state[model.up.bias]["exp_avg_sq"].mul_(1e9)

    spiked_run(folder, spike)
    assert tiepoint.stats(folder, last=4)[0].name == "up.weight"


def save_values(folder, **series):
    with tiepoint.Checkpointer(folder) as ckpt:
        for step, values in enumerate(zip(*series.values(), strict=True)):
            state = {
                name: torch.full((3,), float(one)) for name, one in zip(series, values, strict=True)
            }
            ckpt.save(f"step-{step}", state, step=step)


def changes(folder):
    return [(one["name"], one["change"], one["at"]) for one in as_json("stats", folder)["tensors"]]


def test_the_first_to_break_is_first_and_a_start_from_zero_is_no_spike(folder):
    nan = math.nan
    save_values(
        folder,
        a_later=[1, 1, 1, nan],
        bias=[0, 1, 2, 2],
        falls=[8, 8, 1, 1],
        first=[1, 1, nan, nan],
        mask=[nan] * 4,
    )
    assert changes(folder) == [
        ("first", "Infinity", "step-2"),
        ("a_later", "Infinity", "step-3"),
        ("falls", 8, "step-2"),
        ("bias", 2, "step-1"),
        ("mask", 1, None),
    ]


def test_after_a_rollback_the_spike_is_found_and_the_way_back_is_no_change(folder):
    save_values(folder, w=[1, 2, 10, 50])
    with tiepoint.Checkpointer(folder) as ckpt:
        ckpt.rollback("step-1")
        ckpt.save("again", {"w": torch.full((3,), 2.0)}, step=2)
    assert changes(folder) == [("w", 5, "step-2")]


def test_damage_fails_a_checkpoint_and_is_passed_over_in_a_run(folder):
    save_values(folder, w=[1, 2, 4])
    with open(folder / "step-1/model.safetensors", "r+b") as file:
        file.seek(-4, 2)
        file.write(struct.pack("f", 1e9))
    assert "fails its checksum" in refused("stats", folder / "step-1")
    result = run("--json", "stats", folder)
    assert "passed over 'step-1'" in result.stderr
    report = json.loads(result.stdout)
    assert report["tensors"][0]["rms"] == [1, None, 4]
    assert "fails its checksum" in report["checkpoints"][1]["damage"]


def test_mistakes_are_named(folder):
    train_run(folder, steps=1)
    assert "matches no tensor with 'nothing'" in refused("stats", folder, "--only=nothing")
    assert "--last needs one run" in refused("stats", folder / "step-1", "--last=2", code=2)
    with pytest.raises(tiepoint.NotFoundError, match="matches no"):
        tiepoint.stats(folder / "latest", only="nothing")
    with pytest.raises(tiepoint.NotFoundError, match="step-7"):
        tiepoint.stats(folder / "step-7")
