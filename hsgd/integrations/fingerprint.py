"""A name for a data set's content, by which sites tell whether they hold the same data."""

from __future__ import annotations

import contextlib
import hashlib
import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

_SAMPLES, _MOST_DEPTH = 16, 6


def fingerprint(data: Any) -> str:
    """Hash the length, and some samples from the first to the last.

    Random augmentation gets a fixed seed. A field that still differs between two reads is left out.

    >>> fingerprint([1, 2, 3]) == fingerprint((1, 2, 3)) != fingerprint([1, 2, 4])
    True
    """
    size = len(data)
    places = sorted({at * (size - 1) // (_SAMPLES - 1) for at in range(_SAMPLES)})
    first, second = _read(data, places), _read(data, places)
    steady = sorted(item for item in first.items() if second.get(item[0]) == item[1])
    return hashlib.sha256(repr((size, steady)).encode()).hexdigest()[:16]


def _read(data: Any, places: list[int]) -> dict[str, str]:
    """Hash each field over these samples."""
    fields: dict[str, Any] = {}
    with _seeded():
        for place in places:
            for path, content in _leaves(data[place], "", 0):
                fields.setdefault(path, hashlib.sha256()).update(content)
    return {path: digest.hexdigest() for path, digest in fields.items()}


def _leaves(value: Any, path: str, depth: int) -> Iterator[tuple[str, bytes]]:
    if isinstance(value, torch.Tensor):
        dense = value.detach().cpu().to_dense().flatten()
        yield (
            path,
            dense.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().tobytes(),
        )
    elif isinstance(value, str | bytes | int | float):
        yield path, repr(value).encode()
    elif depth > _MOST_DEPTH:  # Objects may refer to each other in a circle.
        return
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _leaves(item, f"{path}/{key}", depth + 1)
    elif isinstance(value, list | tuple):
        for at, item in enumerate(value):  # Only a sample's own items count as fields.
            yield from _leaves(item, path if depth else f"/{at}", depth + 1)
    elif hasattr(value, "__array_interface__"):
        array = np.asarray(value)
        yield from _leaves(
            array.tolist() if array.dtype.hasobject else array.tobytes(), path, depth + 1
        )
    else:
        yield from _leaves(getattr(value, "__dict__", ""), path, depth + 1)


@contextlib.contextmanager
def _seeded() -> Iterator[None]:
    """Seed the global generators on the host, and afterwards give them their states back."""
    python, numpy = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        random.seed(0)
        np.random.seed(0)
        torch.default_generator.manual_seed(0)
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)
