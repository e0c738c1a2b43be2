"""The one normalisation and climatology of a run of `hsgd train` across sites."""
