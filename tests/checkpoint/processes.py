"""Finding and signalling the processes that a test has started."""

import contextlib
import os
import signal
from pathlib import Path


def descendants(pid):
    found = []
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            found += map(int, listing.read_text().split())
    return [process for child in found for process in (child, *descendants(child))]


def is_running(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def signal_each(pids, number=signal.SIGTERM):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


@contextlib.contextmanager
def killing_descendants(process):
    """torchrun's workers have sessions of their own, which the end of its session would miss."""
    try:
        yield
    finally:
        if process.poll() is None:
            signal_each(descendants(process.pid), signal.SIGKILL)
