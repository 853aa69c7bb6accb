"""Plain values, objects with state, and per-rank values."""

import collections
import copy
import dataclasses
import pickle
import random
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st

import tiepoint
from checks import assert_same, numbered
from ranks import on_threads
from tiepoint import PerRank, Shard

EVERY_KIND = {
    "plain": [None, True, 0, -(2**63), 2**63, -(10**5000), -0.0, float("inf"), float("nan")],
    "text": ["", "é\0😀", b"\0\xff"],
    "containers": [(), (1, [2]), {3, "a", (4,)}, frozenset({5}), {}, {1: "int", "1": "str"}],
    "ordered": collections.OrderedDict(b=1, a=2),
    "counter": collections.Counter({30: 1, 80: 2}),
    "numpy": [np.float32(0.1), np.float64(0.1), np.uint64(2**64 - 1), np.True_, np.str_("a")],
    "dtypes": [torch.bfloat16, np.dtype("int16"), np.float32, torch.Size([2, 3])],
    "tensors": {"a/b": numbered(2), "a": {"b": numbered(3)}, 0: numbered(1), "#0": numbered(4)},
    "arrays": [np.arange(6, dtype=np.uint32).reshape(2, 3), np.array(7.0), np.zeros((0, 2))],
    7: torch.tensor(7),
}


def test_every_kind_of_value_comes_back_with_its_type(ckpt):
    ckpt.save("a", extra=EVERY_KIND)
    loaded = ckpt.load().extra
    assert_same(loaded, EVERY_KIND)
    assert list(loaded["ordered"]) == ["b", "a"]


def test_every_kind_of_value_works_per_rank_too(ckpt):
    value = EVERY_KIND | {"large": numbered(20_000), "large array": np.arange(20_000)}
    ckpt.save("a", extra={"mine": PerRank(value)})
    mine = ckpt.load("a", extra={"mine": PerRank(None)}).extra["mine"]
    assert_same(mine.value, value)
    assert_same(mine.saved[0], value)


_leaves = st.none() | st.booleans() | st.integers() | st.text() | st.binary()
_keys = st.text() | st.integers(-(2**63), 2**63 - 1)
_nests = st.recursive(
    _leaves | st.floats() | st.sets(_leaves) | st.integers(0, 3).map(numbered),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(_keys, inner),
    max_leaves=12,
)


@given(extra=st.dictionaries(_keys, _nests, max_size=3))
def test_any_nest_round_trips(tmp_path_factory, extra):
    with tiepoint.Checkpointer(tmp_path_factory.mktemp("nest")) as ckpt:
        ckpt.save("a", extra=extra)
        assert_same(ckpt.load().extra, extra)


def test_random_number_generators_go_on_where_they_were(ckpt):
    def draw():
        return random.random(), np.random.rand(), generator.random(), torch.rand(1).item()

    generator = np.random.default_rng(1)
    states = [
        random.getstate(),
        np.random.get_state(),
        generator.bit_generator.state,
        torch.get_rng_state(),
    ]
    ckpt.save("a", extra={"rng": states})
    expected = draw()
    python, legacy, modern, torch_state = ckpt.load().extra["rng"]
    random.setstate(python)
    np.random.set_state(legacy)
    generator.bit_generator.state = modern
    torch.set_rng_state(torch_state)
    assert draw() == expected


class Custom:
    pass


def cycle():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (Custom(), "Custom"),
        (collections.namedtuple("Pair", "a b")(1, 2), "Pair"),
        (collections.defaultdict(lambda: 0), "defaultdict"),
        (collections.deque([PerRank(1)]), "plain dicts around it"),
        ("\ud800", "Unicode"),
        ({torch.ones(1)}, "set"),
        (cycle(), "contains itself"),
        (PerRank([PerRank(1)]), "inside another"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_cannot_be_stored_is_refused_by_its_path(ckpt, value, cause):
    with pytest.raises(tiepoint.LayoutError, match=r"extra\['state'\]\[1\]") as raised:
        ckpt.save("a", extra={"state": [0, value]})
    assert cause in str(raised.value)
    assert ckpt.list() == []


class Cursor:
    def __init__(self, position=0, seen=0):
        self.position, self.seen = position, torch.arange(seen)

    def state_dict(self):
        return {"position": self.position, "seen": self.seen}

    def load_state_dict(self, state):
        self.position, self.seen = state["position"], state["seen"]


def test_what_is_given_is_filled_in_place(ckpt):
    saved = {"n": 3, "t": numbered(2), "list": [1, Cursor(5, 4)], "nest": {"a": np.ones(2), "b": 1}}
    ckpt.save("a", extra=saved)
    tensor, cursor, array = torch.zeros(2), Cursor(), np.zeros(2)
    items, nest = [0, cursor], {"a": array, "new": "kept"}
    extra = {"n": 0, "t": tensor, "list": items, "nest": nest, "absent": 9}
    loaded = ckpt.load("a", extra=extra)
    assert loaded.missing == ["extra['nest']['new']", "extra['absent']"]
    for result in (extra, loaded.extra):
        assert (result["n"], result["absent"]) == (3, 9)
        assert result["t"] is tensor and result["list"] is items and result["nest"] is nest
    assert_same(nest, {"a": np.ones(2), "new": "kept", "b": 1})
    assert nest["a"] is array and items == [1, cursor] and cursor.position == 5
    assert_same([tensor, cursor.seen], [numbered(2), torch.arange(4)])


def test_tensors_that_were_not_asked_for_are_not_read(ckpt):
    ckpt.save("a", {"w": numbered(2)}, extra={"epoch": 2, "big": numbered(9), "own": PerRank(1)})
    assert ckpt.load("a", {"w": torch.zeros(2)}).extra == {"epoch": 2}
    assert_same(ckpt.load("a", extra={"big": None}).extra, {"big": numbered(9), "epoch": 2})


def test_plain_values_are_decoded_only_when_somebody_looks(ckpt):
    seen = list(range(1000, 201_000))
    ckpt.save("a", {"w": numbered(2)}, extra={"seen": seen, "epoch": 2})
    tracemalloc.start()
    try:
        loaded = ckpt.load("a", {"w": torch.zeros(2)}, extra={"epoch": 0})
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < len(seen) * 8
    ckpt.delete("a")
    expected = {"epoch": 2, "seen": seen}
    assert pickle.loads(pickle.dumps(loaded)).extra == expected
    assert loaded.extra == expected and loaded.extra is loaded.extra
    assert dataclasses.replace(loaded, missing=["x"]).extra == expected


def test_too_many_plain_values_are_refused_by_their_key(ckpt):
    with pytest.raises(tiepoint.LimitError, match=r"\['loader'\]\['seen'\].*array"):
        ckpt.save("a", extra={"epoch": 2, "loader": {"seen": [None] * 2_100_000}})


@pytest.mark.parametrize(
    "wrong",
    [torch.zeros(3), torch.zeros(2, dtype=torch.int64), {"inner": torch.zeros(2)}, PerRank(0)],
    ids=["shape", "dtype", "kind", "per rank"],
)
def test_a_refused_extra_changes_nothing(ckpt, wrong):
    ckpt.save("a", extra={"cursor": Cursor(5, 4), "n": 1, "ok": numbered(2), "t": numbered(2)})
    extra = {"cursor": Cursor(), "n": 0, "ok": torch.zeros(2), "t": wrong}
    with pytest.raises(tiepoint.LayoutError, match=r"extra(\['t'\]|/t)"):
        ckpt.load("a", extra=extra)
    assert (extra["cursor"].position, extra["n"], extra["ok"].sum()) == (0, 0, 0)


def test_a_scheduler_resumes(ckpt):
    def make():
        optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=1.0)
        optimizer.step()
        schedulers = torch.optim.lr_scheduler
        phases = [
            schedulers.LambdaLR(optimizer, lambda step: step / 2),
            schedulers.MultiStepLR(optimizer, [2, 3]),
        ]
        return schedulers.SequentialLR(optimizer, phases, milestones=[2])

    first, second = make(), make()
    for _ in range(4):
        first.step()
    ckpt.save("a", extra={"scheduler": first})
    ckpt.load("a", extra={"scheduler": second})
    assert_same(second.state_dict(), first.state_dict())


def test_keys_and_shards_of_different_ranks_are_merged(folder):
    def save(ckpt):
        shard = Shard(numbered(4)[ckpt.rank * 2 :][:2], (4,), (ckpt.rank * 2,))
        letters = set("abcdefgh") if ckpt.rank else set("hgfedcba")
        ckpt.save("a", extra={"stages": {ckpt.rank: "x"}, "ema": shard, "letters": letters})

    on_threads(folder, 2, save)
    expected = {"stages": {0: "x", 1: "x"}, "ema": numbered(4), "letters": set("abcdefgh")}
    assert_same(tiepoint.open(folder).load().extra, expected)


@pytest.mark.parametrize("own", [lambda rank: rank, lambda rank: numbered(3) * rank])
def test_values_that_differ_between_ranks_are_refused_unless_marked(folder, own):
    def save(ckpt):
        with pytest.raises(tiepoint.MismatchError, match="cursor.*PerRank"):
            ckpt.save("a", extra={"cursor": own(ckpt.rank)})

    on_threads(folder, 2, save)


def test_each_rank_gets_its_own_value_and_can_reach_the_others(target):
    def own(rank):
        rng = torch.Generator().manual_seed(rank).get_state()
        return {"rng": PerRank(rng), "data": [PerRank(Cursor(rank // 2, 20_000), key=rank // 2)]}

    on_threads(target, 4, lambda ckpt: ckpt.save("a", extra=own(ckpt.rank)))

    def load(ckpt):
        rng, cursor = torch.zeros_like(own(0)["rng"].value), Cursor(-1)
        extra = {"rng": PerRank(rng), "data": [PerRank(cursor, key=ckpt.rank // 2)]}
        ckpt.load("a", extra=extra)
        assert extra["rng"].value is rng and extra["data"][0].value is cursor
        assert_same(rng, own(ckpt.rank)["rng"].value)
        assert_same(cursor.state_dict(), Cursor(ckpt.rank // 2, 20_000).state_dict())
        saved = extra["data"][0].saved
        assert {key: state["position"] for key, state in saved.items()} == {0: 0, 1: 1}
        assert 2 not in saved

    on_threads(target, 4, load)


@pytest.mark.parametrize("world_size", [1, 3])
def test_a_changed_set_of_keys_fails_unless_the_given_value_is_to_be_kept(folder, world_size):
    def save(ckpt):
        value = {"n": ckpt.rank, "big": numbered(20_000)}
        ckpt.save("a", {"w": numbered(2)}, extra={"data": PerRank(value)})

    on_threads(folder, 2, save)

    def load(ckpt):
        fresh = {"n": -1, "big": torch.zeros(20_000)}
        model, data = {"w": torch.zeros(2)}, copy.deepcopy(fresh)
        with pytest.raises(tiepoint.Error, match="data.*on_resize"):
            ckpt.load("a", model, extra={"data": PerRank(data)})
        assert_same([model["w"], data], [torch.zeros(2), fresh])

        kept = ckpt.load("a", model, extra={"data": PerRank(data, on_resize="keep")}).extra["data"]
        assert_same([model["w"], kept.value], [numbered(2), fresh])
        assert [value["n"] for value in kept.saved.values()] == [0, 1]
        with pytest.raises(tiepoint.LayoutError, match="saved for each rank"):
            ckpt.load("a", extra={"data": data})

    on_threads(folder, world_size, load)
    assert list(tiepoint.open(folder).load().extra["data"].saved) == [0, 1]


def test_holding_a_loaded_value_does_not_keep_its_checkpoint_from_being_pruned(folder):
    with tiepoint.Checkpointer(folder, keep_last=1) as ckpt:
        extra = {"data": PerRank(1)}
        ckpt.save("a", extra=extra)
        loaded = ckpt.load("a", extra=extra)
        ckpt.save("b", extra=extra)
    assert [info.name for info in tiepoint.open(folder).list()] == ["b"]
    with pytest.raises(tiepoint.NotFoundError):
        loaded.extra["data"].saved[0]


def test_generators_are_set_in_place_and_count_for_strict(ckpt):
    def generators(seed):
        of_numpy = np.random.default_rng(seed), np.random.RandomState(seed)
        return [torch.Generator().manual_seed(seed), random.Random(seed), *of_numpy]

    def draws(first, *others):
        return [torch.rand(1, generator=first).item(), *(one.random() for one in others)]

    ckpt.save("a", extra=dict(enumerate(generators(1))))
    ckpt.load("a", extra=dict(enumerate(held := generators(2))))
    assert draws(*held) == draws(*generators(1))
    for one in held:
        with pytest.raises(tiepoint.LayoutError, match="lacks.*misspelt"):
            ckpt.load("a", extra={"misspelt": one})
    with pytest.raises(tiepoint.LayoutError, match="no random.Random in the checkpoint"):
        ckpt.load("a", extra={0: random.Random()})
