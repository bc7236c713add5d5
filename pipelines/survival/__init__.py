"""A seeded fault harness, and test hosts. The tests and the benchmarks both run on these."""
