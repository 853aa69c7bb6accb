# PyTorch as users get it: the newest release, from PyPI, with its CUDA libraries.
# pypi.txt lists what pip adds.
channels: [conda-forge, nodefaults]
dependencies:
  - pip
  - python=3.12
