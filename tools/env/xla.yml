# PyTorch/XLA needs the PyTorch release that it was built for. xla.txt lists what pip adds.
channels: [conda-forge, nodefaults]
dependencies:
  - pip
  - python=3.12
  - pytorch-cpu=2.9.1
