# The benchmark's peer for snapshots. It borrows the PyTorch of python.yml, so the two have one
# Python version. dlrover.txt lists what pip adds.
channels: [conda-forge, nodefaults]
dependencies:
  - pip
  - python=3.13
