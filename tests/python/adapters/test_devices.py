"""Tensors that C++ cannot address. PyTorch's lazy device stands in for a GPU.

With `streams`, it also gets CUDA's rules: a copy runs on the thread's current stream, after the
work that is queued there, and a non-blocking one only when the stream or an event is awaited.
"""

import contextlib
import threading
import types

import pytest
import torch
from hypothesis import given, strategies as st

import tiepoint
from checks import assert_same, numbered, on_disk, weights
from models import Tied, train
from tiepoint import PerRank, Shard
from tiepoint._adapters.torch import devices as torch_devices, streams as torch_streams

_LOCK = threading.RLock()


class Event:
    def __init__(self, blocking=False):
        self.stream, self.is_reached = None, False

    def synchronize(self):
        with _LOCK:
            while not self.is_reached:
                self.stream.queue.pop(0)()


class Stream:
    def __init__(self, device=None):
        self.queue = []

    def synchronize(self):
        self.record_event().synchronize()

    def record_event(self, event=None):
        event = event or Event()
        event.stream = self
        self.queue.append(lambda: setattr(event, "is_reached", True))
        return event

    def wait_event(self, event):
        self.queue.append(event.synchronize)

    def wait_stream(self, other):
        self.wait_event(other.record_event())


@pytest.fixture
def streams(monkeypatch):
    local, default = threading.local(), Stream()
    pinned = []

    def current_stream(device=None):
        return getattr(local, "stream", default)

    @contextlib.contextmanager
    def stream(chosen):
        previous, local.stream = current_stream(), chosen
        try:
            yield
        finally:
            local.stream = previous

    def pin(size):
        pinned.append(torch.zeros(size, dtype=torch.uint8))
        return pinned[-1]

    def transfer(destination, source, *, non_blocking):
        host = destination if destination.is_cpu else source
        is_pinned = any(0 <= host.data_ptr() - block.data_ptr() < len(block) for block in pinned)
        assert is_pinned or not non_blocking
        module.unpinned_bytes += 0 if is_pinned else host.nbytes
        with _LOCK:
            current_stream().queue.append(lambda: destination.copy_(source.cpu().clone()))
            if not non_blocking:
                current_stream().synchronize()

    module = types.SimpleNamespace(
        current_stream=current_stream,
        stream=stream,
        device=contextlib.nullcontext,
        Stream=Stream,
        Event=Event,
        pinned=pinned,
        unpinned_bytes=0,
    )
    monkeypatch.setattr(torch, "lazy", module, raising=False)
    monkeypatch.setattr(torch_streams, "_pinned_by_pytorch", pin)
    monkeypatch.setattr(torch_streams, "transfer", transfer)
    return module


@pytest.mark.parametrize("method", ["save", "save_async"])
def test_a_save_sees_the_work_queued_on_the_callers_stream(ckpt, lazy_device, streams, method):
    tensor, side = numbered(3, 4).to(lazy_device), Stream()
    side.queue.append(lambda: tensor.mul_(2))
    with streams.stream(side):
        getattr(ckpt, method)("a", {"w": tensor})
    assert side.queue == []
    tensor.zero_()
    assert_same(on_disk(ckpt.latest()), {"w": numbered(3, 4) * 2})


def test_a_load_comes_after_the_work_queued_on_the_callers_stream(ckpt, lazy_device, streams):
    ckpt.save("a", {"w": numbered(3, 4)})
    tensor, side = torch.zeros(3, 4).to(lazy_device), Stream()
    side.queue.append(lambda: tensor.fill_(9))
    with streams.stream(side):
        ckpt.load("a", {"w": tensor})
    side.synchronize()
    assert_same(tensor, numbered(3, 4))


def test_a_synchronous_save_pins_a_bounded_amount(ckpt, lazy_device, streams):
    whole = numbered(12_000_000, dtype=torch.int32)
    assert_same(on_disk(ckpt.save("a", {"w": whole.to(lazy_device)})), {"w": whole})
    tensor = torch.zeros_like(whole).to(lazy_device)
    ckpt.load("a", {"w": tensor})
    assert_same(tensor, whole)
    assert 0 < sum(map(len, streams.pinned)) <= (32 << 20) + 4096 < whole.nbytes
    assert streams.unpinned_bytes == 0


def test_prepare_pins_one_arena_of_the_exact_size(ckpt, lazy_device, streams):
    state = {f"w{i}": numbered(1_100_000 + i).to(lazy_device) for i in range(5)}
    ckpt.prepare(state)
    ckpt.save_async("a", state).result()
    assert [len(block) for block in streams.pinned] == pytest.approx([22_000_000], abs=10_000)
    state["more"] = numbered(100_000).to(lazy_device)
    assert_same(on_disk(ckpt.save_async("b", state).result()), state)


def test_a_late_copy_follows_the_callers_stream_and_the_step_follows_it(lazy_device, streams):
    tensor, buffers = numbered(6).to(lazy_device), torch_devices.DeviceBuffers()
    callers = streams.current_stream()
    callers.queue.append(lambda: tensor.mul_(2))
    buffers.snapshot(tensor, "'w'", is_late=True)
    buffers.take_snapshots()
    assert not streams.pinned[0].any()
    buffers.follow_late_copies()
    callers.queue.append(tensor.zero_)
    callers.synchronize()
    buffers.await_late_copies()
    assert_same(buffers._arena[:24].view(torch.float32), numbered(6) * 2)


def test_asynchronous_saves_reuse_their_pinned_memory(ckpt, lazy_device, streams):
    state = {f"w{i}": numbered(300_000 + i).to(lazy_device) for i in range(5)}
    state["alias"] = state["w0"]
    futures, pinned = [], []
    for step in range(3):
        futures.append(ckpt.save_async(f"step-{step}", state))
        pinned.append(len(streams.pinned))
        for i in range(5):
            state[f"w{i}"].add_(1)
    assert pinned[0] == pinned[2]
    for step, future in enumerate(futures):
        expected = {f"w{i}": numbered(300_000 + i) + step for i in range(5)}
        assert_same(on_disk(future.result()), expected)


@pytest.mark.parametrize("method", ["save", "save_async"])
def test_a_model_its_optimizer_and_extra_resume_on_a_device(ckpt, lazy_device, method):
    saved = Tied()
    saved_optimizer = torch.optim.Adam(saved.parameters())
    train(saved, saved_optimizer, range(2))
    ckpt.save("cpu", saved, optimizer=saved_optimizer)

    model = Tied(1).to(lazy_device)
    model.head.weight = model.embed.weight
    optimizer = torch.optim.Adam(model.parameters())
    ckpt.load("cpu", model, optimizer=optimizer)
    state = optimizer.state[model.gain]
    assert (state["exp_avg"].device, state["step"].device.type) == (lazy_device, "cpu")

    padded = Shard.flat(numbered(8).to(lazy_device), (2, 3), 0)
    extra = {"flat": padded, "own": PerRank(numbered(2).to(lazy_device))}
    getattr(ckpt, method)("device", model, optimizer=optimizer, extra=extra)
    resumed = Tied(2)
    fresh = torch.optim.Adam(resumed.parameters())
    extra["own"].value.zero_()
    ckpt.load("device", resumed, optimizer=fresh, extra=extra)
    assert_same(weights(resumed), weights(saved))
    assert_same(fresh.state_dict(), saved_optimizer.state_dict())
    assert padded.local.cpu().tolist() == [1, 2, 3, 4, 5, 6, 0, 0]
    assert_same(extra["own"].value, numbered(2))


def test_a_large_tensor_on_a_lazy_device_loses_no_write(ckpt, lazy_device):
    whole = numbered(3000, 1500, dtype=torch.int32)
    ckpt.save("a", {"w": whole})
    tensor = torch.zeros_like(whole).to(lazy_device)
    ckpt.load("a", {"w": tensor})
    assert torch.equal(tensor.cpu(), whole)


@pytest.mark.parametrize("method", ["save", "save_async"])
def test_a_failing_copy_fails_the_save_and_names_the_tensor(
    ckpt, lazy_device, streams, monkeypatch, method
):
    def fail(*_, **__):
        raise RuntimeError("device lost")

    monkeypatch.setattr(torch_streams, "transfer", fail)
    with pytest.raises(tiepoint.Error, match="'w'.*device lost"):
        getattr(ckpt, method)("a", {"w": numbered(2).to(lazy_device)})
    assert ckpt.list() == []


@given(data=st.data())
def test_slabs_are_exactly_a_flat_range_of_any_view(data):
    shape = data.draw(st.lists(st.integers(1, 4), max_size=4))
    view = numbered(*shape).permute(data.draw(st.permutations(range(len(shape)))))
    begin = data.draw(st.integers(0, view.numel() - 1))
    end = data.draw(st.integers(begin + 1, view.numel()))
    slabs = list(torch_devices.slabs(view, begin, end))
    assert_same(torch.cat([slab.flatten() for slab in slabs]), view.flatten()[begin:end])
    assert len(slabs) <= max(1, 2 * view.ndim - 1)
