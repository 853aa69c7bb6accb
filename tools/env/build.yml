# The compiler, Bazel and the C++ libraries. toolchain.sh has them chosen for glibc 2.28.
channels: [conda-forge, nodefaults]
dependencies:
  - auditwheel=6
  - aws-sdk-cpp=1.11
  - bazel=7.7.1
  - cli11=2.7
  - cpp-httplib=0.43
  - cxx-compiler=2.0
  - gmock=1.17
  - gtest=1.17
  - isa-l=2.32
  - libgrpc=1.78.1
  - nanobind=2.12
  - nlohmann_json=3.12
  - openmpi=5.0
  - patchelf=0.19
  - pkg-config=0.29
  - plotly=7.1
  - prometheus-cpp=1.3
  - pyelftools=0
  - wheel=0
  - zlib=1.3
