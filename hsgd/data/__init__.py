"""Data sets and ways to deal them to workers."""
