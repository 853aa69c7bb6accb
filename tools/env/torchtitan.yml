# torchtitan, on the PyTorch from PyPI that it was released for. torchtitan.txt lists what pip adds.
channels: [conda-forge, nodefaults]
dependencies:
  - pip
  - python=3.12
