"""Figures as people say them: 1.3B, 100Mbit, 36h."""

from __future__ import annotations

import math
import re
from argparse import ArgumentTypeError
from collections.abc import Mapping
from datetime import datetime, timedelta

_PREFIXES = {"k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12}
_SECONDS = {"ms": 1e-3, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_LONGEST = 1e10


class Unreadable(ArgumentTypeError, ValueError):
    pass


def count(text: str) -> float:
    return _scaled(text, {"": 1, "b": 1e9, **_PREFIXES}, "a positive number, as in 1.3B or 125M")


def megabits(text: str) -> float:
    """A capital B, with no "it", is a byte."""
    bits = {p + e: size / 1e6 for p, size in _PREFIXES.items() for e in ("", "b", "bit", "bits")}
    bare = re.sub(r"(/s|ps)$", "", text.strip())
    found = _scaled(bare, {"": 1, **bits}, "a positive speed, as in 100Mbit or 25Gbit")
    return 8 * found if bare.endswith("B") else found


def milliseconds(text: str) -> float:
    units = {"": 1, "us": 1e-3, "ms": 1, "s": 1e3}
    return _scaled(text, units, "a time from 0, as in 500 or 0.5s", or_zero=True)


def kilowatts(text: str) -> float:
    return _scaled(text, {"": 1, "w": 1e-3, "kw": 1, "mw": 1e3}, "a power, as in 5.6 or 700W")


def duration(text: str) -> timedelta:
    seconds = _scaled(text, _SECONDS, "a duration, as in 90min, 36h or 2d", or_zero=True)
    return timedelta(seconds=min(seconds, _LONGEST))


def moment(text: str) -> datetime:
    try:
        return datetime.fromisoformat(text.replace("Z", "+00:00"))
    except ValueError:
        raise Unreadable(f"expected a time, as in 2020-06-01T18:00+02:00, got {text!r}") from None


def deadline(text: str) -> datetime | timedelta:
    return moment(text) if re.match(r"\d+[-/:]|\d+\.\d+\.", text) else duration(text)


def _scaled(text: str, units: Mapping[str, float], wanted: str, or_zero: bool = False) -> float:
    number, unit = re.fullmatch(r"(.*?)\s*([a-z]*)", text.strip().lower(), re.DOTALL).groups()  # type: ignore[union-attr]
    try:
        value = float(number) * units[unit]
    except (ValueError, KeyError):
        value = math.nan
    if not (0 < value < math.inf or (or_zero and value == 0)):
        raise Unreadable(f"expected {wanted}, got {text!r}")
    return value
