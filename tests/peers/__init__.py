"""Thin adapters that give other people's kernels our signatures."""
