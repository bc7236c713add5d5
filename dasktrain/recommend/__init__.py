"""Recommenders: matrix factorisation by alternating least squares."""
