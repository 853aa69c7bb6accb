# The last transformers 4. transformers4.txt lists what pip adds.
channels: [conda-forge, nodefaults]
dependencies:
  - pip
  - python=3.12
  - pytorch-cpu=2.9.1
