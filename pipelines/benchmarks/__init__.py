"""Our speed beside the peers', in one run: ``python -m pipelines.benchmarks --help``."""
