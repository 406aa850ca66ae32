"""Side-by-side timings. See docs/benchmarks.md, and README.md in this directory."""
