"""Scripts that put dasktrain to work. Run one in the checkout: ``python -m pipelines.NAME``."""
