# Apart from build.yml because PyTorch and Bazel pin different protobufs.
# python.txt lists what pip adds.
channels: [conda-forge, nodefaults]
dependencies:
  - pip
  - python=3.13
  - pytorch-cpu=2.14.1
