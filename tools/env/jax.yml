# JAX with Flax, optax and Orbax, and PyTorch for loads between the two. jax.txt lists what pip adds.
channels: [conda-forge, nodefaults]
dependencies:
  - pip
  - python=3.13
  - pytorch-cpu=2.14.1
