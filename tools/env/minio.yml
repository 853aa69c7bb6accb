# The S3 server of the tests and the benchmarks.
channels: [conda-forge, nodefaults]
dependencies:
  - minio-server=2025.01
