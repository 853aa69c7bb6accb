# The first transformers 5. transformers5.txt lists what pip adds.
channels: [conda-forge, nodefaults]
dependencies:
  - pip
  - python=3.12
  - pytorch-cpu=2.9.1
