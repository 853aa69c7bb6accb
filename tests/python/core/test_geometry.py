"""Which memory is which piece: Shards, strides, shapes and dtypes."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st

import tiepoint
from checks import assert_same, numbered, on_disk
from ranks import on_threads
from tiepoint import Shard


def rows(whole, rank, world_size):
    """A copy of a rank's rows, cut as torch.chunk cuts."""
    size = -(-len(whole) // world_size)
    local = whole[rank * size : (rank + 1) * size].clone()
    return Shard(local, whole.shape, (rank * size if len(local) else 0, 0))


def flat(whole, rank, size, padding=-1.0):
    """A copy of a rank's `size` flat elements, padded past the end."""
    local = torch.full((size,), padding, dtype=whole.dtype)
    real = whole.flatten()[rank * size : (rank + 1) * size]
    local[: len(real)] = real
    return Shard.flat(local, whole.shape, rank * size)


def assert_loads(target, world_size, state_of):
    """Each rank gets state_of(rank), into memory that held something else."""

    def load(ckpt):
        expected, state = state_of(ckpt.rank), state_of(ckpt.rank)
        pairs = [
            (shard.local, wanted.local)
            for name in state
            for shard, wanted in zip(as_list(state[name]), as_list(expected[name]), strict=True)
        ]
        for local, _ in pairs:
            local.fill_(99)
        ckpt.load("latest", state)
        for local, wanted in pairs:
            assert_same(local, wanted)

    on_threads(target, world_size, load)


def as_list(value):
    return value if isinstance(value, list) else [value]


def saved(target, world_size, state_of):
    return on_threads(target, world_size, lambda ckpt: ckpt.save("a", state_of(ckpt.rank)))[0]


def test_uneven_rows_with_an_empty_piece_load_on_any_number_of_ranks(target):
    whole = numbered(5, 3)
    # The empty piece is rank 0's, and says row 0.
    info = saved(target, 4, lambda rank: {"w": rows(whole, 3 - rank, 4)})
    assert_same(on_disk(info), {"w": whole})
    for size in (1, 3, 7):
        assert_loads(target, size, lambda rank, size=size: {"w": rows(whole, rank, size)})


def refusals(target, world_size, state_of, error=tiepoint.LayoutError):
    def save(ckpt):
        with pytest.raises(error) as raised:
            ckpt.save("a", state_of(ckpt.rank))
        assert ckpt.list() == []
        return str(raised.value)

    return on_threads(target, world_size, save)


def test_ranks_that_claim_different_shapes_are_refused(folder):
    def state_of(rank):
        held = (3, 3, 1)[rank]
        return {"emb": Shard(torch.ones(held, 2), (held * 3, 2), (rank * held, 0))}

    for message in refusals(folder, 3, state_of):
        assert all(word in message for word in ("emb", "[9, 2]", "[3, 2]", "rank")), message


def test_rows_that_nobody_declares_are_refused(folder):
    whole = numbered(6, 2)
    for message in refusals(folder, 3, lambda r: {"emb": rows(whole, r, 3)} if r < 2 else {}):
        assert "emb" in message and "4:6" in message, message


def test_flat_buckets_cut_in_mid_row_store_no_padding(folder):
    wholes = {"a": numbered(3, 3), "b": numbered(2, 5)}
    info = saved(folder, 2, lambda rank: {n: flat(t, rank, 6) for n, t in wholes.items()})
    assert_same(on_disk(info), wholes)
    assert_loads(folder, 3, lambda rank: {n: flat(t, rank, 4, 0) for n, t in wholes.items()})


def test_a_flat_range_inside_a_tensor_parallel_box(folder):
    whole = numbered(3, 4)

    def state_of(rank):
        column = rank // 2 * 2
        share = flat(whole[:, column : column + 2], rank % 2, 4, 0)
        box = (0, column), (3, 2)
        return {"w": Shard.flat(share.local, whole.shape, share.start, box=box)}

    assert_same(on_disk(saved(folder, 4, state_of)), {"w": whole})
    assert_loads(folder, 4, state_of)


def test_fused_gate_and_up_are_stored_in_global_order(folder):
    whole = numbered(8, 2)

    def fused(rank, world_size):
        size = 4 // world_size
        starts = rank * size, 4 + rank * size
        local = torch.cat([whole[start : start + size] for start in starts])
        halves = zip(local.chunk(2), starts, strict=True)
        return {"gate_up": [Shard(half, (8, 2), (start, 0)) for half, start in halves]}

    assert_same(on_disk(saved(folder, 2, lambda rank: fused(rank, 2))), {"gate_up": whole})
    for size in (1, 4):
        assert_loads(folder, size, lambda rank, size=size: fused(rank, size))


def test_a_padded_vocabulary_stores_its_real_rows(folder):
    whole = numbered(11, 2)

    def padded(rank, size, padding):
        local = torch.cat([whole, torch.full((4, 2), padding)])[rank * size : (rank + 1) * size]
        return {"emb": Shard(local, (11, 2), (rank * size, 0), padded=True)}

    assert_same(on_disk(saved(folder, 2, lambda rank: padded(rank, 6, -1.0))), {"emb": whole})
    assert_loads(folder, 5, lambda rank: padded(rank, 3, 0.0))


def test_scalars_and_empty_tensors_keep_their_shapes(folder):
    state = {"s": torch.tensor(7), "one": numbered(1), "none": numbered(0), "flat": numbered(0, 4)}
    assert_same(on_disk(saved(folder, 2, lambda rank: state)), state)
    assert_same(tiepoint.open(folder).load().model, state)


DTYPES = [
    getattr(torch, name)
    for name in [
        "bool",
        "uint8",
        "int8",
        "int16",
        "uint16",
        "int32",
        "uint32",
        "int64",
        "uint64",
        "float16",
        "bfloat16",
        "float32",
        "float64",
        "complex64",
        "float8_e4m3fn",
        "float8_e4m3fnuz",
        "float8_e5m2",
        "float8_e5m2fnuz",
        "float8_e8m0fnu",
        "float4_e2m1fn_x2",
    ]
]


def test_every_dtype_survives_column_shards_bit_for_bit(folder):
    def random_bits(dtype):
        limit = 2 if dtype is torch.bool else 256
        return torch.randint(limit, (4, 3 * dtype.itemsize), dtype=torch.uint8).view(dtype)

    torch.manual_seed(0)
    wholes = {str(dtype): random_bits(dtype) for dtype in DTYPES}

    def columns(state, rank):
        return {n: Shard(t[:, rank : rank + 1], (4, 3), (0, rank)) for n, t in state.items()}

    assert_same(on_disk(saved(folder, 3, lambda rank: columns(wholes, rank))), wholes)
    assert_same(tiepoint.open(folder).load().model, wholes)
    filled = {str(dtype): random_bits(dtype) for dtype in DTYPES}
    on_threads(folder, 3, lambda ckpt: ckpt.load("a", columns(filled, ckpt.rank)))
    assert_same(filled, wholes)


def freed():
    tensor = torch.ones(8)
    view = tensor[2:]
    tensor.untyped_storage().resize_(0)
    return view


def zero3_placeholder():
    parameter = torch.nn.Parameter(torch.empty(0))
    parameter.ds_id, parameter.ds_shape = 0, torch.Size([4, 3])
    return parameter


def wrapper_subclass():
    class Opaque(torch.Tensor):
        """It does not say what it is made of."""

        @classmethod
        def __torch_dispatch__(cls, *_, **__):
            return NotImplemented

    return torch.Tensor._make_wrapper_subclass(Opaque, (2,))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: torch.ones(2, dtype=torch.complex128), "complex128"),
        (lambda: np.array(["text"]), "dtype"),
        (lambda: torch.empty(2, device="meta"), "meta device"),
        (lambda: Shard(torch.empty(2, device="meta"), (2,), (0,)), "meta device"),
        (zero3_placeholder, "ZeRO-3"),
        (freed, "freed"),
        (wrapper_subclass, "Opaque"),
        (lambda: torch.eye(2).to_sparse(), "sparse"),
        (lambda: torch.nn.UninitializedParameter(), "not initialised"),
        (lambda: np.ma.array([1, 2], mask=[0, 1]), "masked"),
        (lambda: 3, "extra="),
        (lambda: Shard(torch.ones(2), (2, 1), (0, 0)), "axes"),
        (lambda: Shard(torch.ones(3), (2,), (0,)), "[2]"),
        (lambda: [Shard(torch.ones(1), (2,), (0,)), Shard(torch.ones(1), (3,), (1,))], "differ"),
    ],
)
def test_what_is_not_its_own_value_is_refused_by_name(ckpt, make, cause):
    with pytest.raises(tiepoint.LayoutError, match="culprit") as raised:
        ckpt.save("a", {"fine": torch.ones(2), "culprit": make()})
    assert cause in str(raised.value)
    assert ckpt.list() == []


def test_a_transposed_tensor_is_row_major_on_disk_and_keeps_its_strides(ckpt):
    source = numbered(3, 4).t()
    assert_same(on_disk(ckpt.save("a", {"w": source})), {"w": source.contiguous()})
    destination = torch.zeros(3, 4).t()
    ckpt.load("a", {"w": destination})
    assert destination.stride() == (1, 4)
    assert_same(destination, source)


@pytest.mark.parametrize("method", ["save", "save_async"])
def test_views_are_saved_as_the_values_that_they_show(ckpt, method):
    complex_values = torch.complex(numbered(2, 3), -numbered(2, 3))
    array = np.arange(24, dtype=np.int32).reshape(4, 6)
    state = {
        "conjugate": complex_values.conj(),
        "negative": complex_values.conj().imag,
        "expanded": numbered(1, 3).expand(4, 3),
        "channels_last": numbered(2, 3, 2, 2).to(memory_format=torch.channels_last),
        "reversed": array[::-1, ::2],
        "big_endian": array.astype(">i4"),
        "broadcast": np.broadcast_to(np.float32(2), (2, 2)),
        "field": np.array([(1, 2.5), (3, 4.5)], dtype="i1,f4")["f1"],
        "flat_matrix": Shard.flat(numbered(2, 3).t(), (6,), 0),
    }
    getattr(ckpt, method)("a", state)
    loaded = ckpt.load().model
    assert_same(loaded.pop("flat_matrix"), numbered(2, 3).t().flatten())
    for name, tensor in loaded.items():
        assert tensor.tolist() == state[name].tolist(), name


def test_awkward_destinations_are_filled_or_refused(ckpt):
    whole = numbered(2, 3, dtype=torch.int32)
    ckpt.save("a", {"w": whole})
    for array in (
        np.zeros((2, 3), ">i4"),
        np.zeros((2, 3), np.int32)[::-1],
        np.zeros((3, 2), "i4").T,
    ):
        ckpt.load("a", {"w": array})
        assert array.tolist() == whole.tolist()
    with pytest.raises(tiepoint.LayoutError, match="'w' is a read-only array"):
        ckpt.load("a", {"w": np.broadcast_to(np.int32(0), (2, 3))})
    with pytest.raises(tiepoint.LayoutError, match="'w' is an expanded view"):
        ckpt.load("a", {"w": torch.zeros(3, dtype=torch.int32).expand(2, 3)})


def test_a_checkpoint_of_empty_ranks_is_valid(target):
    info = saved(target, 3, lambda rank: {} if rank else None)
    run = tiepoint.open(target)
    assert run.list() == [info]
    run.verify("a")
    assert run.load().model == {}


@pytest.mark.parametrize("method", ["save", "save_async"])
def test_split_param_with_an_empty_rank_and_one_that_holds_only_padding(target, method):
    moments = {"a": numbered(3, 3), "b": -numbered(2, 5)}
    starts, padded_sizes = {"a": 0, "b": 12}, {"a": 12, "b": 24}

    def ranges(rank, length, padding):
        """A rank's stretch of one buffer, in which each tensor is followed by its padding."""
        buffer = torch.full((60,), padding)
        state = {}
        for name, moment in moments.items():
            start = starts[name]
            buffer[start : start + moment.numel()] = moment.flatten()
            begin = max(start, rank * length)
            end = min(start + padded_sizes[name], (rank + 1) * length)
            if begin < end:
                state[name] = Shard.flat(buffer[begin:end], moment.shape, begin - start)
        return state

    def save(ckpt):
        # Rank 1 ends in mid-row, rank 2 has nothing but padding, and rank 3 has nothing.
        state = ranges(ckpt.rank, 15, -1.0) if ckpt.rank < 2 else {}
        if ckpt.rank == 2:
            state = {"b": Shard.flat(torch.full((6,), -1.0), (2, 5), 18)}
        getattr(ckpt, method)("a", state)
        return ckpt.latest()

    assert_same(on_disk(on_threads(target, 4, save)[0]), moments)
    for size, length in ((1, 36), (3, 12), (5, 8)):
        assert_loads(target, size, lambda rank, length=length: ranges(rank, length, 0.0))


@st.composite
def grids(draw, shape):
    """Boxes that tile `shape`, some of them empty, each with a rank and an order of axes."""
    cuts = [[0, *sorted(draw(st.lists(st.integers(0, n), max_size=2))), n] for n in shape]
    boxes = itertools.product(*map(itertools.pairwise, cuts))
    orders = st.permutations(range(len(shape)))
    return [(box, draw(st.integers(0, 2)), draw(orders)) for box in boxes]


@given(data=st.data())
def test_any_grid_loads_into_any_other(tmp_path_factory, data):
    shape = data.draw(st.lists(st.integers(0, 5), min_size=1, max_size=3))
    whole = numbered(*shape, dtype=torch.int16)

    def state_of(grid, rank):
        shards = []
        for box, holder, order in grid:
            values = whole[tuple(slice(*span) for span in box)]
            local = torch.empty_permuted(values.shape, order, dtype=whole.dtype).copy_(values)
            shards += [Shard(local, shape, [begin for begin, _ in box])] * (holder == rank)
        return {"w": shards}

    first, second = data.draw(grids(shape)), data.draw(grids(shape))
    folder = tmp_path_factory.mktemp("grid")
    assert_same(on_disk(saved(folder, 3, lambda rank: state_of(first, rank))), {"w": whole})
    assert_loads(folder, 3, lambda rank: state_of(second, rank))
