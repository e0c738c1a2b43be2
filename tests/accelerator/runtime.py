"""What CUDA's runtime would know about a process: its current device, streams and waits."""

import contextlib
import threading
from dataclasses import dataclass, field

import torch

KIND = "standin"


@dataclass
class State:
    """What the stand-in is like, and what has been done with it since the test began."""

    devices: int
    has_float64: bool = True
    #: How often the host has waited for a stream.
    waits: int = 0
    streams_made: int = 0
    #: The devices on which CUDA would have made a context, which takes hundreds of megabytes.
    contexts: set = field(default_factory=set)
    #: The device of each NCCL communicator that was built.
    communicators: list = field(default_factory=list)


class Thread(threading.local):
    """As on CUDA, every new thread begins on device 0."""

    def __init__(self):
        self.device_index = 0
        #: The collectives that this thread's stream waits for, and that may never end.
        self.unfinished = []


state, thread = State(devices=0), Thread()


def reset(devices):
    state.__init__(devices)
    thread.__init__()


def wait_for_stream():
    """Called wherever CUDA would stop the host. Such a wait has no limit."""
    assert not thread.unfinished, "the host waits behind a collective, which a frozen peer can hang"
    state.waits += 1


def set_device_index(index):
    if not 0 <= index < state.devices:
        raise RuntimeError(f"invalid device ordinal {index}")
    thread.device_index = index
    state.contexts.add(index)


@contextlib.contextmanager
def device_index(index):
    """Unlike leaving a stream, going back from here makes no context."""
    before = thread.device_index
    if index is not None:
        set_device_index(index)
    try:
        yield
    finally:
        thread.device_index = before


def index_of(device):
    index = device.index if isinstance(device, torch.device) else device
    return thread.device_index if index is None else index


class Stream:
    """Kernels run at once, so a stream has nothing to order."""

    def __init__(self, device=None, *, is_new=True):
        self.device_index = index_of(device)
        self.device = torch.device(KIND, self.device_index)
        state.streams_made += is_new

    def wait_stream(self, other):
        pass

    def synchronize(self):
        wait_for_stream()

    def __enter__(self):
        self._before = thread.device_index
        set_device_index(self.device_index)
        return self

    def __exit__(self, *error):
        set_device_index(self._before)


def pin_memory(tensor):
    state.contexts.add(thread.device_index)
    return tensor
