class DataError(ValueError):
    """Data cannot be used. The message names the cause, and the flag that would help."""
