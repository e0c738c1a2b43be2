"""Running one job beside the training loop."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

import torch

T = TypeVar("T")


def in_background(job: Callable[[], T], name: str = "hsgd round") -> Callable[[], T]:
    """Start ``job`` and return a function that waits for it. The job must limit its own waits.

    The thread is no daemon: a worker that exits with a round in flight still lets its peers finish.
    """
    future: Future[T] = Future()
    stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None

    def run() -> None:
        try:
            if stream is not None:  # so that its kernels follow those that made its inputs
                torch.cuda.set_device(stream.device)
                torch.cuda.set_stream(stream)
            future.set_result(job())
        except BaseException as error:
            future.set_exception(error)

    thread = threading.Thread(target=run, name=name)
    thread.start()

    def wait() -> T:
        thread.join()
        return future.result()

    return wait
