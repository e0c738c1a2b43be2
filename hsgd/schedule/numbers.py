"""How values are counted and added up, wherever they are."""

from __future__ import annotations

from decimal import Decimal

import torch

#: Where a rule has state, every tensor starts a new block, so that no scale mixes two tensors.
BLOCK = 64
#: The most values of one tensor that a rule which goes by pieces is given at once.
PIECE = 2**16
MOST_WORKERS, MOST_TIERS = 2**20, 8
#: It becomes part of a key in a store.
SITE_NAME = "[A-Za-z0-9][A-Za-z0-9_.-]{0,62}"


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """Means and state are kept in this, so that half precision is rounded once."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def as_float64(values: torch.Tensor) -> torch.Tensor:
    """The values in float64: on their own device, or on the host if that device has none."""
    try:
        return values.double()
    except TypeError:  # This is how Apple's MPS refuses.
        return values.cpu().double()


def figure(value: float) -> str:
    """Three digits or more, and no exponent."""
    return f"{value:,.0f}" if value >= 100 else f"{Decimal(f'{value:.3g}'):f}"


def duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.3g} {unit}"
    return f"{seconds:.3g} s" if seconds >= 1 else f"{1e3 * seconds:.3g} ms"
