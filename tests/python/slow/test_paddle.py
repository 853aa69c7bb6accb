"""PaddlePaddle's tensors, layers and optimizers, alone and under its own launcher."""

import numpy as np
import paddle
import pytest
from paddle.distributed import fleet

import tiepoint
from manual import FRAMEWORKS, run_examples
from paddle_models import (
    Tied,
    adamw,
    allow_fleet_on_the_cpu,
    exact,
    fill_state,
    launched,
    state_by_name,
    train,
)
from tiepoint import PerRank, Shard

DTYPES = [
    "bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32",
    "float64", "complex64", "float8_e4m3fn", "float8_e5m2",
]  # fmt: skip


def numbered(*shape, dtype="float32"):
    return paddle.arange(1, 1 + int(np.prod(shape))).reshape(shape).astype("float32").astype(dtype)


@pytest.mark.parametrize("method", ["save", "save_async"])
def test_every_dtype_and_view_comes_back(ckpt, method):
    state = {dtype: numbered(2, 3, dtype=dtype) for dtype in DTYPES}
    state |= {"scalar": paddle.to_tensor(7.0), "none": paddle.zeros([0, 4])}
    state |= {"transposed": numbered(2, 3).T, "window": numbered(4, 6)[1:3, ::2]}
    expected = exact(state)
    getattr(ckpt, method)("a", state)
    state["float32"].zero_()
    assert exact(ckpt.load("a").model) == expected
    empty = {name: paddle.zeros(t.shape).astype(t.dtype) for name, t in state.items()}
    ckpt.load("a", empty)
    assert exact(empty) == expected


def test_steps_restores_the_randomness_of_dropout(tmp_path):
    def masks(name, last, seed):
        model, dropout = Tied(seed), paddle.nn.Dropout()
        with tiepoint.Checkpointer(tmp_path / name) as ckpt:
            return [dropout(paddle.ones([64])).tolist() for _ in ckpt.steps(last, model)]

    assert masks("stopped", 2, seed=0) + masks("stopped", 4, seed=1) == masks("unbroken", 4, seed=0)


def test_a_load_casts_on_request(ckpt):
    whole = paddle.rand([1500, 1000])
    ckpt.save("a", {"w": whole})
    narrow = paddle.zeros_like(whole).astype("bfloat16")
    with pytest.raises(tiepoint.LayoutError, match="cast=True"):
        ckpt.load("a", {"w": narrow})
    ckpt.load("a", {"w": narrow}, cast=True)
    assert exact(narrow) == exact(whole.astype("bfloat16"))


@pytest.mark.parametrize("kind", ["AdamW", "Adam", "Momentum", "RMSProp"])
def test_training_goes_on_as_if_never_stopped(target, kind):
    def start(seed):
        model, rate = Tied(seed), paddle.optimizer.lr.StepDecay(0.01, 1, 0.5)
        return model, getattr(paddle.optimizer, kind)(rate, parameters=model.parameters()), rate

    (model, optimizer, rate), (resumed, fresh, _) = start(0), start(1)
    train(model, optimizer, range(2))
    rate.step()
    extra = {"own": PerRank(paddle.zeros([2]))}
    with tiepoint.Checkpointer(target) as ckpt:
        info = ckpt.save("a", model, optimizer=optimizer, extra={"own": PerRank(numbered(2))})
        ckpt.load("a", resumed, optimizer=fresh, extra=extra)
    assert info.ties == [["embed.weight", "head.weight"]]
    assert exact(extra["own"].value) == exact(numbered(2))
    assert state_by_name(resumed, fresh) == state_by_name(model, optimizer) != {}
    train(model, optimizer, range(2, 4))
    train(resumed, fresh, range(2, 4))
    assert exact(resumed) == exact(model)


def test_bf16_weights_keep_their_masters(ckpt):
    model, resumed = (Tied(seed).to(dtype="bfloat16") for seed in (0, 1))
    optimizer, fresh = (adamw(one, multi_precision=True) for one in (model, resumed))
    fill_state(optimizer, 0)
    ckpt.save("a", model, optimizer=optimizer)
    ckpt.load("a", resumed, optimizer=fresh)
    assert exact(resumed) == exact(model) and resumed.up.weight.dtype == paddle.bfloat16
    assert state_by_name(resumed, fresh) == state_by_name(model, optimizer)
    assert "up.weight_master" in state_by_name(resumed, fresh)


def test_another_kind_of_optimizer_is_refused_before_anything_changes(ckpt):
    model, other = Tied(), Tied(1)
    train(model, optimizer := adamw(model), range(1))
    ckpt.save("a", model, optimizer=optimizer)
    with pytest.raises(tiepoint.LayoutError, match="which Momentum does not keep"):
        ckpt.load("a", other, optimizer=paddle.optimizer.Momentum(parameters=other.parameters()))
    assert exact(other) == exact(Tied(1))


MOMENTS = {"a/moment1_0": ((3, 3), "float32"), "b/moment1_0": ((2, 5), "bfloat16")}


def ranges(rank, length, *, filled):
    """One buffer holds both tensors, each padded to 18 elements. A rank has `length` of it."""
    state = {}
    for number, (name, (shape, dtype)) in enumerate(MOMENTS.items()):
        begin, end = max(rank * length - 18 * number, 0), min((rank + 1) * length - 18 * number, 18)
        if begin < end:
            values = np.arange(begin + 1, end + 1) if filled else np.full(end - begin, -1)
            local = paddle.to_tensor(values, "float32").astype(dtype)
            state[name] = Shard.flat(local, shape, begin)
    return state


def save_ranges(target):
    with tiepoint.Checkpointer(target) as ckpt:
        # The third rank has only padding, and the fourth nothing.
        state = ranges(ckpt.rank, 14, filled=True)
        ckpt.save("sync", extra=state)
        ckpt.save_async("async", state)
        for shard in state.values():
            shard.local.zero_()
    return {name: shard.start for name, shard in state.items()}


def load_ranges(target):
    with tiepoint.Checkpointer(target) as ckpt:
        length = -(-36 // ckpt.world_size)
        first, second = (ranges(ckpt.rank, length, filled=False) for _ in range(2))
        ckpt.load("sync", {}, extra=first)
        ckpt.load("async", second)
    return [shard.local.astype("int32").tolist() for s in (first, second) for shard in s.values()]


def test_flat_ranges_with_an_empty_rank_and_one_of_padding(folder):
    starts = launched(4, save_ranges, folder)
    assert starts[2:] == [{"b/moment1_0": 10}, {}]
    whole = {name: numbered(*shape, dtype=dtype) for name, (shape, dtype) in MOMENTS.items()}
    run = tiepoint.open(folder)
    assert exact(run.load("sync").extra) == exact(run.load("async").model) == exact(whole)
    buffer = [*range(1, 10), *[0] * 9, *range(1, 11), *[0] * 8]
    for world_size in (1, 3, 5):
        results = launched(world_size, load_ranges, folder)
        for half in (0, 1):
            pieces = [r[len(r) // 2 :] if half else r[: len(r) // 2] for r in results]
            assert [n for rank in pieces for piece in rank for n in piece] == buffer


def sharded(seed, split_param):
    """Paddle's own sharding stage 1."""
    model = Tied(seed)
    optimizer = adamw(model, 0.01 + seed)
    if (world_size := paddle.distributed.get_world_size()) == 1:
        return model, optimizer
    allow_fleet_on_the_cpu()
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"dp_degree": 1, "sharding_degree": world_size}
    strategy.hybrid_configs["sharding_configs"].split_param = split_param
    fleet.init(is_collective=True, strategy=strategy)
    optimizer = fleet.distributed_optimizer(optimizer)
    assert type(optimizer._inner_opt).__name__.endswith("V2") == split_param
    return fleet.distributed_model(model), optimizer


def train_and_save(target, split_param):
    model, optimizer = sharded(0, split_param)
    train(model, optimizer, range(2))
    with tiepoint.Checkpointer(target) as ckpt:
        ckpt.save("sync", model, optimizer=optimizer)
        ckpt.save_async("async", model, optimizer=optimizer)
        train(model, optimizer, range(2, 4))
    return exact(model._layers), [
        t.shape for name, t in optimizer.state_dict().items() if "ment1" in name
    ]


def resume(target, name, split_param):
    model, optimizer = sharded(1, split_param)
    with tiepoint.Checkpointer(target) as ckpt:
        ckpt.load(name, model, optimizer=optimizer)
    train(model, optimizer, range(2, 4))
    return exact(getattr(model, "_layers", model))


@pytest.fixture(scope="module")
def never_stopped():
    model = Tied()
    train(model, adamw(model), range(4))
    return exact(model)


def test_split_param_resumes_on_other_numbers_of_ranks(folder, never_stopped):
    results = launched(4, train_and_save, folder, True)
    # Each of the three parameters is padded to 256, so the last rank has only padding.
    assert [shapes for _, shapes in results] == [[[192]], [[64], [128]], [[128], [64]], [[192]]]
    assert results[0][0] == never_stopped
    for world_size, name in ((1, "sync"), (3, "async"), (5, "sync")):
        assert launched(world_size, resume, folder, name, True) == [never_stopped] * world_size


def test_whole_parameters_leave_a_rank_empty_and_resume_split(served, never_stopped):
    results = launched(4, train_and_save, served, False)
    assert [len(shapes) for _, shapes in results] == [1, 1, 1, 0]
    assert launched(2, resume, served, "async", True) == [never_stopped] * 2
    assert launched(2, resume, served, "sync", False) == [never_stopped] * 2


def drift_and_resume(target):
    paddle.distributed.init_parallel_env()
    models = [paddle.DataParallel(paddle.nn.Linear(2, 3)) for _ in "ab"]
    optimizers = [adamw(model) for model in models]
    with models[0].no_sync():
        (models[0](paddle.ones([1, 2])).sum() * paddle.distributed.get_rank()).backward()
    optimizers[0].step()
    with tiepoint.Checkpointer(target) as ckpt:
        ckpt.save("a", models[0], optimizer=optimizers[0])
        ckpt.load("a", models[1], optimizer=optimizers[1])
    return list(map(state_by_name, models, optimizers))


def test_each_rank_gets_back_what_has_drifted_under_data_parallel(folder):
    first, second = launched(2, drift_and_resume, folder)
    assert first[0] == first[1] != second[0] == second[1]


def test_the_manuals_example():
    layer = Tied()
    assert run_examples(FRAMEWORKS, "PaddlePaddle", layer=layer, optimizer=adamw(layer))
