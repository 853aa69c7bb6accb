"""Every byte comes back, from any kind of tensor."""

import pytest
import torch
from on_gpu import assert_bits, every_way, start, stored

import tiepoint
from tiepoint import PerRank, Shard
from tiepoint.pilot.exactness import DTYPES, random_views


def round_trip(ckpt, way, dtypes, row):
    def views():
        return {k: v for dtype in dtypes for k, v in random_views(dtype, row, "cuda").items()}

    state, into = views(), views()
    start(ckpt, way, "a", state)
    assert_bits(stored(ckpt, "a"), state)
    ckpt.load("a", into)
    assert_bits(into, state)


@every_way
def test_every_dtype_and_stride(ckpt, way):
    round_trip(ckpt, way, DTYPES, 88)


@pytest.mark.slow
@every_way
def test_views_that_are_larger_than_one_copy_and_one_registration(ckpt, way):
    round_trip(ckpt, way, [torch.float32], 3_300_008)


@every_way
def test_lazy_and_expanded_views(ckpt, way):
    values = torch.randn(300, 500, dtype=torch.complex64, device="cuda")
    state = {"conj": values.conj(), "neg": values.conj().imag, "wide": values[0].expand(9, -1)}
    start(ckpt, way, "a", state)
    assert_bits(stored(ckpt, "a"), state)


@every_way
def test_padding_ties_and_tensors_of_the_cpu_beside_them(ckpt, way):
    def extra(padded):
        own = PerRank(padded[0, :3].clone())
        return {"padded": Shard(padded, (5, 6), (0, 0), padded=True), "own": own}

    state = {"cpu": torch.randn(1000), "gpu": torch.randn(1000, device="cuda")}
    values, into = (torch.randn(8, 8, device="cuda") for _ in range(2))
    start(ckpt, way, "a", state, extra=extra(values), parts={"tied": dict.fromkeys("ab", values)})
    loaded = ckpt.load("a", {}, extra=extra(into), parts={"tied": None}, strict=False)
    assert_bits(stored(ckpt, "a"), state)
    assert_bits(loaded.parts["tied"], dict.fromkeys("ab", values))
    assert torch.equal(into, torch.nn.functional.pad(values[:5, :6], (0, 2, 0, 3)))
    assert torch.equal(loaded.extra["own"].value, values[0, :3])


@every_way
def test_a_function_and_a_dtype_shape_the_files(ckpt, way):
    def served(state_dict):
        k, v = state_dict["kv"].unflatten(0, (-1, 2, 4)).unbind(1)
        return {"k": k.flatten(0, 1), "v": v.flatten(0, 1).T, "table": state_dict["table"][:-3]}

    state, into = ({n: torch.randn(64, 48, device="cuda") for n in ("kv", "table")} for _ in "ab")
    start(ckpt, way, "a", state, extra={"step": 1}, names=served, dtype=torch.bfloat16)
    assert_bits(stored(ckpt, "a"), state)
    expected = {name: tensor.cpu().bfloat16() for name, tensor in served(state).items()}
    assert_bits(dict(tiepoint.open(ckpt.target).weights("a")), expected)
    ckpt.load("a", into)
    assert_bits(into, state)


def test_a_load_converts_dtypes(ckpt):
    values = torch.randn(2000, 1500, device="cuda")
    ckpt.save("a", {"w": values})
    into = {"w": torch.zeros(1500, 2000, dtype=torch.bfloat16, device="cuda").t()}
    ckpt.load("a", into, cast=True)
    assert_bits(into, {"w": values.bfloat16()})


@pytest.mark.parametrize("way", ["overlap", "rescue-overlap"])
def test_a_state_that_grows_and_lies_on_all_devices(ckpt, way):
    state = {}
    for step, elements in enumerate((1000, 1 << 20, (1 << 20) + 600_000, 10)):
        device = f"cuda:{step % torch.cuda.device_count()}"
        state[f"w{step}"] = torch.randn(elements, device=device)
        start(ckpt, way, str(step), state)
        assert_bits(stored(ckpt, str(step)), state)


@every_way
def test_a_failing_copy_fails_the_save_and_names_the_tensor(ckpt, way, monkeypatch):
    def fail(*_):
        raise RuntimeError("device lost")

    monkeypatch.setattr("tiepoint._adapters.torch.streams.transfer", fail)
    with pytest.raises(tiepoint.Error, match="'w'.*device lost"):
        start(ckpt, way, "a", {"w": torch.ones(2, device="cuda")})
        ckpt.wait()
    assert ckpt.list() == []


def test_ctrl_c_during_a_copy_is_raised_as_itself(ckpt, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    state = {"w": torch.ones(2, device="cuda")}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("tiepoint._adapters.torch.streams.transfer", interrupt)
        ckpt.save("a", state)
    ckpt.save("a", state)
    assert_bits(stored(ckpt, "a"), state)
