"""Sizes, limits and dtypes that all packages share, and the formatting of numbers for messages."""

from __future__ import annotations

from decimal import Decimal
from typing import NamedTuple

import torch

#: Where a rule has state, every tensor starts a new block, so that no scale mixes two tensors.
BLOCK = 64
#: A user's codec or mean is given at most this many values of one tensor at once: a piece.
PIECE = 2**16
MOST_WORKERS, MOST_TIERS = 2**20, 8
#: A site's name must match this, since it becomes part of a key in a store.
SITE_NAME = "[A-Za-z0-9][A-Za-z0-9_.-]{0,62}"
#: The name under which the combiner beats, and holds slices.
COMBINER = "hsgd-combiner"


class Form(NamedTuple):
    """The length and dtype of one row of a message, and the device on which it is wanted."""

    size: int
    dtype: torch.dtype
    device: torch.device


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype for means and state, in which half precision is rounded only once."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def as_float64(values: torch.Tensor) -> torch.Tensor:
    """The values in float64: on their own device, or on the host if that device has none."""
    try:
        return values.double()
    except TypeError:  # This is how Apple's MPS refuses.
        return values.cpu().double()


def figure(value: float) -> str:
    """Format a number with three significant digits or more, and no exponent."""
    return f"{value:,.0f}" if value >= 100 else f"{Decimal(f'{value:.3g}'):f}"


def duration(seconds: float) -> str:
    """Format a length of time in a unit that suits it, from milliseconds to days."""
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.3g} {unit}"
    return f"{seconds:.3g} s" if seconds >= 1 else f"{1e3 * seconds:.3g} ms"
