"""JAX, with the trees of Flax and optax, and the checkpoints of Orbax."""
