"""Saving every worker's state, and loading it on the same workers or on others."""
