"""Runs a job in a thread, either beside the training loop or to put a time limit on it."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

import torch

T = TypeVar("T")


class Overdue(RuntimeError):
    """Raised by ``within`` when a job outlasts its limit."""


def in_background(
    job: Callable[[], T], name: str, stream: torch.Stream | None = None
) -> Callable[[], T]:
    """Start ``job`` and return a function that waits for it. The job must limit its own waits.

    Its kernels run on ``stream``, after those queued so far and beside later ones. The thread is
    no daemon: a worker that exits with a round in flight still lets its peers finish.
    """

    def on_side_stream() -> T:
        assert stream is not None
        torch.accelerator.set_device_index(stream.device_index)
        torch.accelerator.set_stream(stream)
        try:
            return job()
        finally:
            stream.synchronize()

    if stream is not None:
        stream.wait_stream(torch.accelerator.current_stream(stream.device_index))
    thread, future = started(job if stream is None else on_side_stream, name, daemon=False)

    def wait() -> T:
        thread.join()
        return future.result()

    return wait


def within(seconds: float, job: Callable[[], T]) -> T:
    """Return the result of ``job``, or raise ``Overdue`` after so many ``seconds``.

    This is for calls that have no limit of their own, such as ``TCPStore.add``. An overdue job
    cannot be stopped, so its thread is left behind.
    """
    thread, future = started(job, "hsgd call", daemon=True)
    thread.join(seconds)
    if not future.done():
        raise Overdue(f"no answer within {seconds:g} s")
    return future.result()


def started(job: Callable[[], T], name: str, daemon: bool) -> tuple[threading.Thread, Future[T]]:
    """Start ``job`` in a new thread, and return that with a future for its result or error."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(job())
        except BaseException as error:
            future.set_exception(error)

    thread = threading.Thread(target=run, name=name, daemon=daemon)
    thread.start()
    return thread, future
