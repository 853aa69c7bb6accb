# To check deploy/kubernetes without a cluster.
channels: [conda-forge, nodefaults]
dependencies:
  - kubernetes-client=1
  - pip
  - python=3.13
