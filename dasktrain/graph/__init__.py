"""Graphs, and iterations over their edges."""
