"""Dealing one data set to all workers of all sites, so that each sample is trained on once."""
