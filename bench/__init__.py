"""The benchmarks. `./dev bench` runs them, and docs/performance.md describes them."""
