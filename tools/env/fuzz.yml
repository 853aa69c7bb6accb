# libFuzzer needs clang.
channels: [conda-forge, nodefaults]
dependencies:
  - clangxx=22.1
  - compiler-rt=22.1
