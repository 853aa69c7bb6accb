# Formatters and linters for everything but Python.
channels: [conda-forge, nodefaults]
dependencies:
  - buf=1.66
  - buildifier=8.5
  - clang=22.1
  - clang-tools=22.1
  - shellcheck=0.11
