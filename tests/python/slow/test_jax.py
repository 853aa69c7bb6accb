"""Trees of JAX's arrays, in one process with four devices."""

import collections
import re
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from flax.training.train_state import TrainState
from safetensors.flax import load_file

import tiepoint
from checks import assert_same, on_disk
from jax_trees import MESH, Net, abstract, assert_same_tree, counted, on, params, step
from manual import FRAMEWORKS, run_examples
from ranks import command
from tiepoint._adapters.jax import arrays


def test_a_tree_is_stored_by_its_paths_and_loads_into_any_sharding(ckpt):
    info = ckpt.save("a", params(), metrics={"loss": jnp.float32(2)})
    assert info.metrics == {"loss": 2}
    assert sorted(on_disk(info)) == ["dense.bias", "dense.kernel", "scales.0"]
    for spec in [(), ("y",), (("y", "x"),), (None, "x")]:
        like = abstract(params(), lambda leaf, spec=spec: on(*spec) if leaf.ndim == 2 else on("x"))
        found = ckpt.load("a", like).model
        assert_same_tree(found, params())
        assert found["dense"]["kernel"].sharding == on(*spec)


def test_a_load_leaves_the_given_trees_as_they_are(ckpt):
    ckpt.save(
        "a", params(), parts={"other": params(2)}, extra={"ema": params(3), "best": params(4)}
    )
    given = params(9)
    found = ckpt.load("a", given, parts={"other": given}, extra={"ema": given, "best": given})
    trees = [found.model, found.parts["other"], found.extra["ema"], found.extra["best"], given]
    assert_same_tree(trees, [params(n) for n in (1, 2, 3, 4, 9)])
    assert found.model["dense"]["kernel"].sharding == on("x", "y")
    # An array that was not placed must stay free to meet those that were.
    assert not found.model["scales"][0].committed


def test_what_is_not_loaded_keeps_its_value(ckpt, folder):
    ckpt.save("a", {"a": counted(2), "b": counted(2)}, extra={"state": {"a": counted(2)}})
    given = {"a": jnp.zeros(2), "b": jnp.zeros(2), "new": counted(3)}
    for arguments in (
        {"model": given},
        {"extra": {"state": given}},
        {"extra": {"none": given["a"]}},
    ):
        with pytest.raises(tiepoint.LayoutError, match="lacks"):
            ckpt.load("a", **arguments)
    found = ckpt.load("a", given, extra={"state": given}, strict=False)
    assert_same_tree(found.model, given | {"a": counted(2), "b": counted(2)})
    assert_same_tree(found.extra["state"], given | {"a": counted(2)})
    assert_same_tree(
        tiepoint.open(folder).load("a", given, only="b").model, given | {"b": counted(2)}
    )
    with pytest.raises(tiepoint.LayoutError, match=r"'a' is F32 \[2\]"):
        ckpt.load("a", {"a": jnp.zeros(3), "b": jnp.zeros(2)})


def optax_state(start):
    masked = optax.masked(
        optax.adamw(optax.linear_schedule(1, 0, 9)), {"dense": True, "scales": False}
    )
    chain = optax.chain(optax.clip_by_global_norm(1), masked)
    return chain.update(params(start), chain.init(params()), params())[1]


@pytest.mark.parametrize("place", ["model", "part", "extra"])
def test_any_kind_of_node_and_leaf_comes_back(ckpt, place):
    pair = collections.namedtuple("pair", "first second")

    def tree(start):
        keys = {
            "usual": jax.random.key(start),
            "rbg": jax.device_put(jax.random.split(jax.random.key(start, impl="rbg"), 4), on("x")),
        }
        plain = {"count": start, "rate": start / 3, "name": str(start), "array": np.full(2, start)}
        return optax_state(start), keys, pair(plain, {7: counted(0), 8: counted(start=start)})

    def arguments(value):
        return {"model": {"model": value}, "part": {"parts": {"p": value}}}.get(
            place, {"extra": {"p": value}}
        )

    ckpt.save("a", **arguments(tree(1)))
    for like in (tree(2), abstract(tree(2), lambda leaf: leaf.sharding)):
        found = ckpt.load("a", **arguments(like))
        found = found.model if place == "model" else (found.parts or found.extra)["p"]
        assert_same_tree(found, tree(1))
        assert found[1]["rbg"].sharding.is_equivalent_to(on("x"), 1)


def test_a_key_keeps_its_implementation(ckpt):
    key = jax.random.key(3, impl="unsafe_rbg")
    ckpt.save("a", extra={"key": key, "own": tiepoint.PerRank(key), "bare": counted(2)})
    for given in (None, jax.random.key(0, impl="rbg")):
        found = ckpt.load("a", extra={"key": given, "own": tiepoint.PerRank(given)}).extra
        assert_same_tree([found["key"], found["own"].value], [key, key])
    with pytest.raises(tiepoint.LayoutError, match=r"extra\['bare'\]"):
        ckpt.load("a", extra={"bare": key})


@pytest.mark.parametrize("place", ["model", "extra"])
def test_a_count_may_be_a_number_on_one_side_and_an_array_on_the_other(ckpt, place):
    def fresh():
        return TrainState.create(apply_fn=None, params={"w": counted(2)}, tx=adam)

    def through(saved, given):
        ckpt.save("a", **{place: {"state": saved}}, overwrite=True)
        return getattr(ckpt.load("a", **{place: {"state": given}}), place)["state"]

    adam = optax.adam(0.1)
    stepped = jax.jit(lambda state: state.apply_gradients(grads=state.params))(fresh())
    found = through(stepped, fresh())
    assert found.step == 1
    assert_same_tree([found.params, found.opt_state], [stepped.params, stepped.opt_state])
    assert_same_tree(through(fresh(), stepped).step, jnp.int32(0))


DTYPES = "bool int8 uint32 float16 bfloat16 float8_e4m3fn float8_e5m2 complex64"
DTYPES += " int2 int4 uint4 float4_e2m1fn float8_e4m3 float8_e3m4 float8_e4m3b11fnuz"


@pytest.mark.parametrize("is_on_cpu", [True, False])
def test_each_dtype_comes_back(ckpt, monkeypatch, is_on_cpu):
    """An accelerator's arrays are fetched, which works for these too."""
    monkeypatch.setattr(arrays, "_is_on_cpu", lambda _: is_on_cpu)
    tree = {
        name: jax.device_put(np.arange(-8, 8).reshape(4, 4).astype(name), on(None, "y"))
        for name in DTYPES.split()
    }
    small = {name: counted(2, dtype=name) for name in tree}
    ckpt.save_async("a", tree, extra={"tree": tree, "own": tiepoint.PerRank(small)}).result()
    like = abstract(tree, lambda _: on("x"))
    found = ckpt.load("a", like, extra={"tree": like, "own": tiepoint.PerRank(abstract(small))})
    assert_same_tree(
        [found.model, found.extra["tree"], found.extra["own"].value], [tree, tree, small]
    )
    with pytest.raises(tiepoint.LayoutError, match="values for 'int8' that int2 lacks"):
        ckpt.load("a", {"int8": like["int2"]}, strict=False)


def test_two_leaves_with_one_name_are_refused(ckpt):
    array = counted(2)
    for tree in ({"a.b": array, "a": {"b": array}}, {"a": {0: array, "0": counted(3)}}):
        for call in (ckpt.save, ckpt.prepare):
            with pytest.raises(tiepoint.UsageError, match=r"are both named 'a\.[b0]'"):
                call(*["x"][: call == ckpt.save], tree)


def test_one_array_under_two_names_is_stored_once_and_comes_back_twice(ckpt):
    array = counted(4)
    assert ckpt.save("a", {"embed": array, "head": array}).ties == [["embed", "head"]]
    ckpt.save("b", {"embed": array, "head": array + 1})
    zeros = dict.fromkeys(["embed", "head"], jnp.zeros(4))
    assert_same_tree(ckpt.load("b", zeros).model, {"embed": array, "head": array + 1})
    found = ckpt.load("a", zeros).model
    # A step refuses to be given one buffer twice.
    doubled = jax.jit(lambda tree: jax.tree.map(lambda x: 2 * x, tree), donate_argnums=0)(found)
    assert_same_tree(doubled, {"embed": 2 * array, "head": 2 * array})


@pytest.mark.parametrize("call", ["save", "save_async", "snapshot"])
@pytest.mark.parametrize("dtype", [None, jnp.bfloat16])
def test_a_step_may_take_the_memory_as_soon_as_the_call_returns(folder, call, dtype):
    step = jax.jit(lambda x: x + 1, donate_argnums=0)
    array = step(jnp.zeros(1 << 22))
    with tiepoint.Checkpointer(folder, rescue=call == "snapshot") as ckpt:
        address = array.unsafe_buffer_pointer()
        getattr(ckpt, call)("a", {"w": array}, extra={"n": 1}, dtype=dtype)
        assert step(array).unsafe_buffer_pointer() == address
        with pytest.raises(tiepoint.LayoutError, match="'w' has been deleted"):
            ckpt.prepare({"w": array})
    found = tiepoint.open(folder).load("a", {"w": jnp.zeros(1 << 22)}).model
    assert_same_tree(found, {"w": jnp.ones(1 << 22)})


def test_a_module_and_its_optimizer_are_updated_in_place(ckpt):
    def made(seed, tx=optax.adamw):
        model = Net(seed)
        return model, nnx.Optimizer(model, tx(0.1), wrt=nnx.Param)

    model, optimizer = made(0)
    step(model, optimizer)
    info = ckpt.save("a", model, optimizer=optimizer, parts={"again": (model, optimizer)})
    assert "layers.1.kernel" in on_disk(info)
    step(model, optimizer)
    with jax.set_mesh(MESH):
        described = nnx.eval_shape(lambda: made(1))
    for other, its_optimizer in (made(1), described):
        with jax.set_mesh(MESH):
            assert ckpt.load("a", other, optimizer=its_optimizer).model is other
        step(other, its_optimizer)
        assert_same_tree(
            jax.tree.leaves([other, its_optimizer]), jax.tree.leaves([model, optimizer])
        )

    other, simpler = made(1, optax.sgd)
    with pytest.raises(tiepoint.LayoutError, match="which the optimizer lacks"):
        ckpt.load("a", other, optimizer=simpler)
    assert_same_tree(nnx.state(other), nnx.state(Net(1)))
    ckpt.save("b", other, optimizer=simpler)
    with pytest.raises(tiepoint.LayoutError, match=r"lacks .*opt_state\.0\.count"):
        ckpt.load("b", model, optimizer=optimizer)
    for state in (optax.adam(1).init(params()), optax.sgd(1).init(params())):
        with pytest.raises(tiepoint.UsageError, match="give the state of optax in extra="):
            ckpt.save("c", params(), optimizer=state)


def test_the_state_of_a_module_is_a_tree_with_the_same_names(ckpt):
    ckpt.save("a", Net(0))
    given = nnx.state(Net(1))
    assert_same_tree([ckpt.load("a", given).model, given], [nnx.state(Net(0)), nnx.state(Net(1))])


def test_a_flipped_bit_is_refused_by_name(ckpt):
    model = Net(0)
    path = Path(ckpt.save("a", {"big": counted(1 << 18), "net": model}).path, "model.safetensors")
    contents = bytearray(path.read_bytes())
    contents[len(contents) // 2] ^= 4
    path.write_bytes(contents)
    other = Net(1)
    with pytest.raises(tiepoint.CorruptionError, match="'big'"):
        ckpt.load("a", {"big": jnp.zeros(1 << 18), "net": other})
    assert_same_tree(nnx.state(other), nnx.state(Net(1)))


ADAM = optax.adam(0.1)


@jax.jit
def functional_step(weights, state):
    updates, state = ADAM.update(jax.tree.map(jnp.sin, weights), state)
    return optax.apply_updates(weights, updates), state


def test_steps_resumes_into_the_dicts_that_it_is_given(folder):
    def train(target, last):
        model, parts, extra = params(), {"ema": params()}, {"opt": ADAM.init(params())}
        with tiepoint.Checkpointer(target) as ckpt:
            for _ in ckpt.steps(last, model, parts=parts, extra=extra):
                new, extra["opt"] = functional_step(model, extra["opt"])
                model.update(new)
                parts["ema"] = optax.incremental_update(model, parts["ema"], 0.5)
        return model, parts, extra

    train(folder, 2)
    assert_same_tree(train(folder, 4), train(folder / "unbroken", 4))


def test_steps_refuses_a_loop_whose_results_it_would_never_see(ckpt):
    weights, state = params(), ADAM.init(params())
    with pytest.raises(tiepoint.UsageError, match="replaced no array of the model"):
        for _ in ckpt.steps(3, weights):
            weights, state = functional_step(weights, state)
    with pytest.raises(tiepoint.UsageError, match=r"replaced no array of extra\['opt'\]"):
        for _ in ckpt.steps(3, weights, extra={"opt": state}):
            new, state = functional_step(weights, state)
            weights.update(new)
    with pytest.raises(tiepoint.UsageError, match="into the model, a TrainState"):
        ckpt.steps(3, TrainState.create(apply_fn=None, params=weights, tx=ADAM))
    assert ckpt.list() == []


def test_steps_resumes_into_dicts_that_the_loop_holds_on_to(folder):
    def train(last):
        model = {"w": jnp.zeros(2)}
        # One dict may start two states.
        ema, held = {"w": jnp.zeros(2)}, {"w": jnp.zeros(2)}
        extra = {"held": held, "best": model}
        with tiepoint.Checkpointer(folder) as ckpt:
            for _ in ckpt.steps(last, model, parts={"ema": ema}, extra=extra):
                extra["best"] = {"w": extra["best"]["w"] + 4}
                for rate, tree in enumerate([model, ema, held], 1):
                    tree.update(w=tree["w"] + rate)
        return [int(tree["w"][0]) for tree in (model, ema, held, extra["best"])]

    assert [train(2), train(3)] == [[2, 4, 6, 8], [3, 6, 9, 12]]


def test_steps_notices_state_that_is_kept_elsewhere(ckpt):
    model = Net(0)
    with pytest.raises(tiepoint.UsageError, match="replaced no array of the model"):
        for _ in ckpt.steps(1, model):
            nnx.clone(model)(counted(3, 4))
    fresh = TrainState.create(apply_fn=None, params=params(), tx=optax.sgd(0.1))
    run = {"state": fresh}
    with pytest.warns(tiepoint.CheckpointWarning, match=r"no array of parts\['ema'\]"):
        for _ in ckpt.steps(2, run, parts={"ema": params()}):
            run["state"] = run["state"].apply_gradients(grads=params())
    with pytest.raises(tiepoint.UsageError, match="had 2 updates before the step and has 1 now"):
        for _ in ckpt.steps(3, run := {"state": fresh}):
            run["state"] = fresh.apply_gradients(grads=params())
    assert ckpt.latest().step == 2


def test_streams_of_keys_are_saved_and_not_drawn_from(ckpt):
    rngs, other = nnx.Rngs(0), nnx.Rngs(1)
    rngs()
    ckpt.save("a", extra={"rngs": rngs})
    ckpt.load("a", extra={"rngs": other})
    assert int(rngs.default.count[...]) == 1
    assert_same_tree(other(), rngs())


def test_values_that_are_not_jaxs_are_stored_as_ever(ckpt):
    counts = collections.defaultdict(int, {1: 2, "a": 3})
    ckpt.save("a", extra={"counts": counts, "rate": 2.5})
    given = {"counts": collections.defaultdict(int)}
    assert ckpt.load("a", extra=dict(given)).extra["counts"] is given["counts"] == counts
    with pytest.raises(tiepoint.LayoutError, match="int32 here, but 2.5"):
        ckpt.load("a", extra={"rate": jnp.int32(0)})


MOVES = [
    lambda x: x.T,
    lambda x: x.reshape(2, 2, 3, 2).swapaxes(1, 2).reshape(6, 4),
    lambda x: jnp.concatenate(jnp.split(x, 3, axis=1)[::-1]),
    lambda x: jnp.stack(list(x), 1)[None].squeeze(0),
    lambda x: jnp.flip(x[1:, ::2], 0).astype(x.dtype).copy(),
    lambda x: jax.jit(jnp.transpose)(x)[-1],
    lambda x: x.ravel(order="F")[1:-2],
]


@pytest.mark.parametrize("move", MOVES)
def test_a_function_of_jaxs_gives_the_files_their_names(ckpt, move):
    info = ckpt.save("a", params(), names=lambda flat: {"w": move(flat["dense.kernel"])})
    expected = move(jnp.asarray(np.asarray(params()["dense"]["kernel"])))
    assert_same_tree(load_file(Path(info.path, "model.safetensors")), {"w": expected})
    assert_same_tree(ckpt.load("a", params(2)).model, params())


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: 2 * x, "uses mul on 'w'"),
        (lambda x: x.astype("int32"), "uses a cast to int32 on 'w'"),
        (lambda x: jnp.broadcast_to(x, (2, 3)), "uses broadcast_in_dim on 'w'"),
        (lambda x: jnp.concatenate([x, jnp.ones(1)]), "uses concatenate on 'w'"),
        (lambda x: jnp.ones(1), "not made of the model's tensors"),
    ],
)
def test_a_function_that_computes_is_refused(ckpt, function, cause):
    with pytest.raises(tiepoint.UsageError, match=cause):
        ckpt.prepare({"w": counted(3)}, names=lambda flat: {"w": function(flat["w"])})


def test_a_checkpoint_of_pytorchs_loads_into_jax_and_the_reverse(ckpt):
    def in_pytorch(seed):
        torch.manual_seed(seed)
        return torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Linear(6, 2).bfloat16())

    module = in_pytorch(0)
    ckpt.save("torch", module, extra={"mean": torch.ones(2).bfloat16()})
    like = [
        {
            "weight": jax.ShapeDtypeStruct(shape, dtype, sharding=on("x", "y")),
            "bias": jnp.zeros(shape[0], dtype),
        }
        for shape, dtype in (((6, 4), "float32"), ((2, 6), "bfloat16"))
    ]
    found = ckpt.load("torch", like, extra={"mean": jnp.zeros(2, "bfloat16")})
    first, x = found.model[0], counted(3, 4)
    expected = module[0](torch.tensor(np.asarray(x))).detach()
    np.testing.assert_allclose(x @ first["weight"].T + first["bias"], expected, rtol=1e-5)

    ckpt.save("jax", found.model, extra=found.extra)
    other = in_pytorch(1)
    back = ckpt.load("jax", other, extra={"mean": None})
    assert_same(dict(other.state_dict()), dict(module.state_dict()))
    assert_same(back.extra["mean"], torch.ones(2).bfloat16())


def test_an_optimizer_of_the_other_framework_is_refused(ckpt):
    module, model = (
        torch.nn.Linear(4, 2, bias=False),
        nnx.Linear(2, 4, use_bias=False, rngs=nnx.Rngs(0)),
    )
    module.register_parameter("kernel", module._parameters.pop("weight"))
    sides = {
        "torch": (module, torch.optim.Adam(module.parameters())),
        "jax": (model, nnx.Optimizer(model, optax.adam(1), wrt=nnx.Param)),
    }
    for name, (one, optimizer) in sides.items():
        ckpt.save(name, one, optimizer=optimizer)
    for name, (one, optimizer) in zip(reversed(sides), sides.values(), strict=True):
        with pytest.raises(tiepoint.LayoutError, match="lacks .?optimizer"):
            ckpt.load(name, one, optimizer=optimizer)


def test_a_program_without_pytorch_gets_numpys_arrays(ckpt, folder):
    ckpt.save("a", params())
    program = "import sys, jax, tiepoint; "
    program += "print(tiepoint.open(sys.argv[1]).load().model, 'torch' in sys.modules)"
    assert re.search(
        r"array\(.*bfloat16.* False$", command(sys.executable, "-c", program, folder).stdout, re.S
    )


def test_the_manuals_examples():
    assert run_examples(FRAMEWORKS, "JAX") >= 2
