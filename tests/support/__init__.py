"""Real servers and workers on loopback, for the tests, the chaos run and the benchmarks."""
