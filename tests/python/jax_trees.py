"""Small trees of JAX's on four CPU devices, and their comparison."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import AxisType, NamedSharding, PartitionSpec

MESH = jax.make_mesh((2, 2), ("x", "y"), (AxisType.Auto,) * 2)


def on(*spec):
    return NamedSharding(MESH, PartitionSpec(*spec))


def counted(*shape, dtype="float32", start=1):
    return (start + jnp.arange(np.prod(shape, dtype=int))).reshape(shape).astype(dtype)


def params(start=1):
    kernel = jax.device_put(counted(4, 6, start=start) / 7, on("x", "y"))
    bias = jax.device_put(counted(6, dtype="bfloat16", start=start), on())
    return {"dense": {"kernel": kernel, "bias": bias}, "scales": [counted(2, start=start), None]}


def abstract(tree, sharding=None):
    def described(leaf):
        if not isinstance(leaf, jax.Array):
            return leaf
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding and sharding(leaf))

    return jax.tree.map(described, tree)


def assert_same_tree(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for one, other in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert type(one) is type(other)
        if not isinstance(other, jax.Array):
            assert np.array_equal(one, other)
            continue
        assert (one.dtype, one.shape) == (other.dtype, other.shape)
        if jax.dtypes.issubdtype(other.dtype, jax.dtypes.prng_key):
            one, other = map(jax.random.key_data, (one, other))
        assert np.asarray(one).tobytes() == np.asarray(other).tobytes()


class Net(nnx.Module):
    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        self.layers = nnx.List(
            [nnx.Linear(4, 4, rngs=rngs), nnx.Linear(4, 2, use_bias=False, rngs=rngs)]
        )
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.layers[1](self.dropout(self.layers[0](x)))


def step(model, optimizer):
    optimizer.update(model, nnx.grad(lambda m: (m(counted(3, 4)) ** 2).mean())(model))
