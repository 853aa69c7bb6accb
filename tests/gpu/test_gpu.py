"""What only a GPU can show. This one file needs only the wheel, PyTorch 2.11 or later and pytest:

    pytest -s -rs test_gpu.py

Without a GPU the tensors are the CPU's, and the checks of streams and graphs are skipped. The last
test prints speeds. It saves TIEPOINT_TEST_GB gigabytes, by default 16 on a GPU, under TMPDIR, and
needs four times that of host memory.
"""

import functools
import os
import shutil
import statistics
import threading
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import tiepoint
from tiepoint._save.overlap import LateCopy

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="there is no GPU")
every_way = pytest.mark.parametrize("way", ["save", "async", "overlap"])
# About a third of a second.
CYCLES = 500_000_000

DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.uint16, torch.int16, torch.uint32, torch.int32),
    *(torch.uint64, torch.int64, torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex64, torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu),
    *(torch.float8_e4m3fnuz, torch.float8_e5m2fnuz, torch.float4_e2m1fn_x2),
]
VIEWS = {
    "packed": lambda whole: whole,
    "transposed": lambda whole: whole.permute(2, 0, 1),
    "gapped": lambda whole: whole[1:, ::2, 3:-3],
    "row": lambda whole: whole[1, :, 5],
    "scalar": lambda whole: whole[1, 2, 3],
    "empty": lambda whole: whole[:0],
}


@pytest.fixture
def ckpt(tmp_path):
    with tiepoint.Checkpointer(tmp_path / "run", rank=0, world_size=1, timeout=120) as checkpointer:
        yield checkpointer
    shutil.rmtree(tmp_path)


@pytest.fixture
def group(tmp_path):
    backend = "cpu:gloo,cuda:nccl" if HAS_GPU else "gloo"
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def synchronize():
    if HAS_GPU:
        torch.cuda.synchronize()


def bits(tensor):
    """On the CPU, as integers, so that NaNs compare equal."""
    integer = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize]
    local = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return local.detach().resolve_conj().resolve_neg().view(integer).cpu().clone()


def random_bits(dtype, shape):
    high = 2 if dtype is torch.bool else 256
    size = (*shape[:-1], shape[-1] * dtype.itemsize)
    return torch.randint(high, size, dtype=torch.uint8, device=DEVICE).view(dtype)


def start(ckpt, way, name, state):
    """Returns when the caller may go on, and gives the optimizer whose step an overlap awaits."""
    optimizer = torch.optim.SGD(list(state.values()), lr=1)
    if way == "save":
        ckpt.save(name, state, optimizer=optimizer)
    else:
        ckpt.save_async(name, state, optimizer=optimizer, overlap=way == "overlap")
    return optimizer


def stored(ckpt, name):
    return ckpt.load(name).model


def assert_bits(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert torch.equal(bits(actual[name]), bits(tensor)), name


@every_way
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_and_stride_bit_for_bit(ckpt, way, dtype):
    def views():
        # The larger is more than one copy's worth.
        shapes = {"small": (3, 7, 11), "large": (3, 700, 2104 // dtype.itemsize)}
        return {
            f"{size}.{kind}": view(random_bits(dtype, shape))
            for size, shape in shapes.items()
            for kind, view in VIEWS.items()
            if kind != "scalar" or dtype is not torch.float4_e2m1fn_x2
        }

    state, into = views(), views()
    start(ckpt, way, "a", state)
    assert_bits(stored(ckpt, "a"), state)
    ckpt.load("a", into)
    assert_bits(into, state)


@every_way
def test_lazy_and_expanded_views(ckpt, way):
    values = torch.randn(300, 500, dtype=torch.complex64, device=DEVICE)
    state = {"conj": values.conj(), "neg": values.conj().imag, "wide": values[0].expand(9, -1)}
    start(ckpt, way, "a", state)
    assert_bits(stored(ckpt, "a"), state)


def test_a_load_converts_dtypes(ckpt):
    values = torch.randn(2000, 1500, device=DEVICE)
    ckpt.save("a", {"w": values})
    into = {"w": torch.zeros(1500, 2000, dtype=torch.bfloat16, device=DEVICE).t()}
    ckpt.load("a", into, cast=True)
    assert_bits(into, {"w": values.bfloat16()})


@needs_gpu
@every_way
@pytest.mark.parametrize("side", [False, True], ids=["default", "side"])
def test_a_save_sees_a_write_that_is_still_queued(ckpt, way, side):
    state = {"w": torch.zeros(8 << 20, device=DEVICE)}
    # Pinning memory may wait for the device, which would hide the fault.
    start(ckpt, way, "first", state)
    ckpt.wait()
    with torch.cuda.stream(torch.cuda.Stream() if side else torch.cuda.current_stream()):
        torch.cuda._sleep(CYCLES)
        state["w"].fill_(7)
        start(ckpt, way, "a", state)
    assert (stored(ckpt, "a")["w"] == 7).all()


@needs_gpu
def test_a_load_comes_after_a_write_that_is_still_queued(ckpt):
    state = {"w": torch.full((8 << 20,), 7.0, device=DEVICE)}
    ckpt.save("a", state)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(CYCLES)
        state["w"].zero_()
        ckpt.load("a", state)
    synchronize()
    assert (state["w"] == 7).all()


@every_way
def test_a_change_right_after_the_call_is_not_saved(ckpt, way):
    state = {f"w{i}": torch.zeros(8 << 20, device=DEVICE) for i in range(8)}
    for tensor in state.values():
        tensor.grad = torch.full_like(tensor, -1)
    for number in range(3):
        start(ckpt, way, str(number), state).step()
    for number in range(3):
        assert all((tensor == number).all() for tensor in stored(ckpt, str(number)).values())


def sharded_training(ckpt, *, saves):
    """Yields after each step, with all that can be saved."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(512, 2048), nn.GELU(), nn.Linear(2048, 512)).to(DEVICE)
    mesh = init_device_mesh(DEVICE, (1,))
    for module in (model[0], model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    scaler = torch.amp.GradScaler(DEVICE, growth_interval=2)
    state = {"model": model, "optimizer": optimizer, "extra": {"scaler": scaler}}
    if saves:
        ckpt.prepare(**state)
    for step in range(6):
        # One step overflows, and is skipped.
        batch = torch.randn(64, 512, device=DEVICE) * (torch.inf if step == 3 else 1)
        scaler.scale(model(batch).square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        if saves:
            ckpt.save_async(str(step), **state, overlap=True)
        yield state


@pytest.mark.usefixtures("group")
def test_fsdp2_with_fused_adam_and_a_scaler(ckpt):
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


@pytest.mark.filterwarnings("ignore:.*fork", "ignore:This DataLoader")
@pytest.mark.parametrize("way", ["async", "overlap"])
def test_a_data_loader_forks_during_a_save(ckpt, way):
    state = {f"w{i}": torch.randn(8 << 20, device=DEVICE) for i in range(8)}
    loader = torch.utils.data.DataLoader(
        range(64), 8, num_workers=2, pin_memory=HAS_GPU, multiprocessing_context="fork"
    )
    for name in "ab":
        start(ckpt, way, name, state)
        assert sum(int(batch.sum()) for batch in loader) == 2016
        assert_bits(stored(ckpt, name), state)
        state["w0"] += 1


@needs_gpu
@pytest.mark.parametrize("way", ["async", "overlap"])
def test_a_graph_is_captured_during_a_save(ckpt, way, monkeypatch):
    state = {f"w{i}": torch.randn(32 << 20, device=DEVICE) for i in range(8)}
    counter, graph = torch.zeros(1, device=DEVICE), torch.cuda.CUDAGraph()
    start(ckpt, way, "first", state)
    ckpt.wait()
    # The saving thread gets to its wait for the device only once the capture has begun.
    capturing, on_copied = threading.Event(), LateCopy.on_copied
    monkeypatch.setattr(LateCopy, "on_copied", lambda self: capturing.wait(60) and on_copied(self))
    start(ckpt, way, "a", state)
    with torch.cuda.graph(graph):
        counter += 1
        capturing.set()
        time.sleep(2)
    graph.replay()
    assert counter.item() == 1
    assert_bits(stored(ckpt, "a"), state)


def median_seconds(work, after):
    """Of three runs after a first one, which is returned too."""
    times = []
    for _ in range(4):
        synchronize()
        begun = time.perf_counter()
        work()
        times.append(time.perf_counter() - begun)
        after()
    return statistics.median(times[1:]), times[0]


@pytest.mark.usefixtures("group")
def test_speeds(ckpt, tmp_path):
    count = max(round(float(os.environ.get("TIEPOINT_TEST_GB", 16 if HAS_GPU else 0.5)) * 16), 1)
    state = {f"w{i}": torch.randn(15_625_000, device=DEVICE) for i in range(count)}
    gigabytes = count / 16

    def show(what, work, after=synchronize):
        usual, first = median_seconds(work, after)
        print(f"{what:32} {usual:8.4f} s {gigabytes / usual:8.1f} GB/s   first {first:.4f} s")

    def clear():
        ckpt.wait()
        ckpt.delete("a")

    def overlapped_copy():
        start(ckpt, "overlap", "a", state)
        ckpt.wait_copied()

    print(f"\n{gigabytes:g} GB on {torch.cuda.get_device_name() if HAS_GPU else 'the CPU'}")
    bare = [torch.empty(15_625_000, pin_memory=HAS_GPU) for _ in state]
    pairs = list(zip(bare, state.values(), strict=True))
    show("a bare copy", lambda: ([a.copy_(b, non_blocking=True) for a, b in pairs], synchronize()))
    pairs.clear()
    bare.clear()

    ckpt.prepare(state)
    time.sleep(gigabytes)
    show("save_async's stall", functools.partial(start, ckpt, "async", "a", state), clear)
    show("its stall with overlap", functools.partial(start, ckpt, "overlap", "a", state), clear)
    show("its copy with overlap", overlapped_copy, clear)
    show("save", functools.partial(start, ckpt, "save", "a", state), clear)
    ckpt.save("a", state)
    first = bits(state["w0"])
    state["w0"].zero_()
    show("load", lambda: ckpt.load("a", state))
    assert torch.equal(bits(state["w0"]), first)
    clear()

    options = StagingOptions(
        use_pinned_memory=HAS_GPU,
        use_shared_memory=False,
        use_async_staging=False,
        use_non_blocking_copy=HAS_GPU,
    )
    stager, futures = DefaultStager(options), []
    show(
        "DCP's pinned stager's stall",
        lambda: futures.append(
            dcp.async_save(state, checkpoint_id=tmp_path / "dcp", async_stager=stager)
        ),
        lambda: (futures.pop().result(), shutil.rmtree(tmp_path / "dcp")),
    )
    stager.close()
