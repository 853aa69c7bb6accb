# promtool and kubectl, to check deploy/.
channels: [conda-forge, nodefaults]
dependencies:
  - kubernetes-client=1
  - prometheus=2
