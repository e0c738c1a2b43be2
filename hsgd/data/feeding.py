"""From the cache on disk to batches on the device, without making a step wait."""

from __future__ import annotations

import queue
import threading
from collections import OrderedDict
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Pixels = NDArray[np.float32]
Batch = tuple[Tensor, ...]

_TILE = 48
_BATCHES_AHEAD = 3


class WindowReader:
    """Windows of one rank's channels, from tiles of which the latest stay in RAM."""

    def __init__(self, values: Pixels, channels: slice, ram_bytes: int) -> None:
        self._values = values[channels]
        self._ram_bytes = ram_bytes
        self._kept: OrderedDict[Hashable, Pixels] = OrderedDict()
        self._lock = threading.RLock()  # training's prefetcher reads while we evaluate
        self.bytes_held = 0

    def read(self, frame: int, top: int, left: int, height: int, width: int) -> Pixels:
        """(channels, height, width), with NaN beyond the cube's edges."""
        channels, _, rows, columns = self._values.shape
        window = np.full((channels, height, width), np.nan, np.float32)
        for row, from_rows, to_rows in _spans(top, height, rows):
            for column, from_columns, to_columns in _spans(left, width, columns):
                tile = self._tile(frame, row, column)
                window[:, to_rows, to_columns] = tile[:, from_rows, from_columns]
        return window

    def remembered(self, key: Hashable, make: Callable[[], Pixels]) -> Pixels:
        """``make()``, kept within the same budget as the tiles."""
        with self._lock:
            if key not in self._kept:
                self._kept[key] = made = make()
                self.bytes_held += made.nbytes
            self._kept.move_to_end(key)
            found = self._kept[key]
            while self.bytes_held > self._ram_bytes:
                self.bytes_held -= self._kept.popitem(last=False)[1].nbytes
            return found

    def _tile(self, frame: int, top: int, left: int) -> Pixels:
        def load() -> Pixels:
            return np.array(self._values[:, frame, top : top + _TILE, left : left + _TILE])

        return self.remembered((frame, top, left), load)


def _spans(start: int, length: int, limit: int) -> Iterator[tuple[int, slice, slice]]:
    """Along one axis: each tile's start, and where a window overlaps it, in both their terms."""
    first, stop = max(start, 0), min(start + length, limit)
    for tile in range(first - first % _TILE, stop if first < stop else 0, _TILE):
        low, high = max(first, tile), min(stop, tile + _TILE)
        yield tile, slice(low - tile, high - tile), slice(low - start, high - start)


def prefetched(
    batches: Iterable[Batch], device: torch.device, timeout: float = 600
) -> Generator[Batch, None, None]:
    """The same batches on ``device``, prepared ahead by a thread that ends with the iterator."""
    ready: queue.Queue[Batch | BaseException | None] = queue.Queue(_BATCHES_AHEAD)
    stopped = threading.Event()
    stream = None if device.type == "cpu" else torch.Stream(device)

    def produce() -> None:
        try:
            if stream is not None:
                # A new thread is on the first GPU. Leaving a stream would make a context there.
                torch.accelerator.set_device_index(stream.device_index)
            for batch in batches:
                ready.put(batch if stream is None else _copied(batch, stream))
                if stopped.is_set():
                    return
            ready.put(None)
        except BaseException as error:
            ready.put(error)

    threading.Thread(target=produce, name="hsgd-prefetch", daemon=True).start()
    try:
        while (batch := ready.get(timeout=timeout)) is not None:
            if isinstance(batch, BaseException):
                raise batch
            for tensor in batch if stream is not None else ():
                tensor.record_stream(torch.accelerator.current_stream(device))
            yield batch
    except queue.Empty:
        raise TimeoutError(f"no batch could be read within {timeout:g} s") from None
    finally:
        stopped.set()
        while not ready.empty():  # so that the thread's last put does not block
            ready.get_nowait()


def _copied(batch: Batch, stream: torch.Stream) -> Batch:
    with stream:
        copies = tuple(each.pin_memory().to(stream.device, non_blocking=True) for each in batch)
    stream.synchronize()
    return copies
