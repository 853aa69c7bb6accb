# Libraries of optimizers. timm needs torchvision, which decides PyTorch's release.
# optimizers.txt lists what pip adds.
channels: [conda-forge, nodefaults]
dependencies:
  - pip
  - python=3.12
  - pytorch-cpu=2.13
  - torchvision=0.28.0
