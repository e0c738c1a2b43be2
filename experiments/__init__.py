"""Benchmarks and reproductions, run from a checkout. README.md lists the commands."""
