# PaddlePaddle without PyTorch. paddle.txt lists what pip adds.
channels: [conda-forge, nodefaults]
dependencies:
  - pip
  - python=3.12
