# Other trainers, and libraries of low precision. trainers.txt lists what pip adds.
channels: [conda-forge, nodefaults]
dependencies:
  - pip
  - python=3.13
  - pytorch-cpu=2.14.1
