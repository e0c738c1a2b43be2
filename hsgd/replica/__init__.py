"""Finds a model's tensors and its optimizer's state, reads them as flat chunks, and writes back."""
