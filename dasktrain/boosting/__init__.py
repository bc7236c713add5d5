"""Boosted trees, grown from histograms that are exact in any order."""
