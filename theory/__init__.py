"""Bounds and exact analysis of hierarchical SGD."""
