"""One folder for each benchmark.

Worker processes cannot import functions from a ``__main__.py``, so those files hold none.
"""
