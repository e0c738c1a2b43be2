"""Each site's hours, and their file."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

FORMAT, VERSION = "hsgd-hours", 1


@dataclass(frozen=True)
class Timetable:
    """When each site trains.

    Attributes:
        hours: by site, the start and end of each stretch, with a time zone.
    """

    hours: Mapping[str, Sequence[tuple[datetime, datetime]]]

    def __post_init__(self) -> None:
        for site, stretches in self.hours.items():
            for start, end in stretches:
                if start.tzinfo is None or end.tzinfo is None or end <= start:
                    raise ValueError(
                        f"{site}'s hours from {start} to {end} need time zones, and to end later"
                    )

    @property
    def end(self) -> float:
        """Of the last stretch of all, in seconds since 1970."""
        return max((end.timestamp() for each in self.hours.values() for _, end in each), default=0)

    def allows(self, site: str, seconds: float) -> bool:
        """After the last stretch of all, every site may: what is left must still be done."""
        own = (start.timestamp() <= seconds < end.timestamp() for start, end in self.hours[site])
        return any(own) or seconds >= self.end

    def save(self, path: str | os.PathLike[str]) -> None:
        """As JSON, which may be edited."""
        stored = {"format": FORMAT, "version": VERSION, "hours": dict(self.hours)}
        text = json.dumps(stored, default=datetime.isoformat, indent=1)
        Path(path).expanduser().write_text(text + "\n")

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Timetable:
        """What ``save`` or ``hsgd schedule`` has written."""
        try:
            stored = json.loads(Path(path).expanduser().read_bytes())
            if (stored["format"], stored["version"]) != (FORMAT, VERSION):
                raise ValueError(f"this hsgd reads {FORMAT} at version {VERSION}")
            parse = datetime.fromisoformat
            by_site = stored["hours"].items()
            return Timetable({k: [(parse(a), parse(b)) for a, b in own] for k, own in by_site})
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise ValueError(f"{path} is no timetable of `hsgd schedule`: {error}") from None
