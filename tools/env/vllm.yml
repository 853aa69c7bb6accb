# vLLM on a CPU, for its suite alone. vllm.txt lists what pip adds, and the suite adds vLLM itself.
channels: [conda-forge, nodefaults]
dependencies:
  - pip
  - python=3.12
