"""Benchmarks and reproductions. Run each from a checkout: python -m experiments.NAME."""
