"""Linear models: kernels, then training loops, then estimators."""
