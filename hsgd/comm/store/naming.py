"""The store's keys: where each document lies, and what a key says. See docs/formats.md."""

from __future__ import annotations

import re
from typing import Literal

from hsgd.comm.store.documents import Author
from hsgd.schedule.numbers import SITE_NAME

RUN, HEARTBEATS, SNAPSHOTS = "run.json", "sites", "snapshots"
RECORD, LEASES, TABLES = "record.json", "leases", "tables"
BEGINNING, PLAN, ARRIVALS, ORDERS = "beginning.json", "plan.json", "start/arrivals", "orders"
FIRST_CANDIDATES = "candidates.json"
#: Under this name, a site tries whether the store honours conditional puts.
TRIAL = "/trial"


def folder(kind: Literal["rounds", "data"], round_: int) -> str:
    """Name the folder of a round's documents, or of its tensors."""
    return f"{kind}/{round_:09d}"


def record_key(round_: int) -> str:
    """Name a round's record."""
    return f"{folder('rounds', round_)}/{RECORD}"


def contribution_key(round_: int, author: Author, kind: str) -> str:
    """Name a job's contribution to a round."""
    return f"{folder('rounds', round_)}/{author}.{kind}.json"


def heartbeat_key(author: Author) -> str:
    """Name a job's heartbeat."""
    return f"{HEARTBEATS}/{author}.sign.json"


def snapshot_key(round_: int, kind: Literal["json", "pin", "floor"] = "json") -> str:
    """Name the snapshot or the pin before a round, or the watermark that voids earlier rounds."""
    return f"{SNAPSHOTS}/{round_:09d}.{kind}"


def run_marker_key(run: str) -> str:
    """Name the empty object by which a listing of the snapshots shows whose they are."""
    return f"{SNAPSHOTS}/run-{run}.json"


def order_key(number: int) -> str:
    """Name one of the owner's orders, which are counted from 0."""
    return f"{ORDERS}/{number:09d}.json"


def lease_key(table: str, number: int) -> str:
    """Name one state of a table of leases."""
    return f"{LEASES}/{table}/{number:012d}.json"


def lease_of(key: str) -> int | None:
    """Read the number from the key of such a state."""
    found = re.fullmatch(rf"{LEASES}/\w+/([0-9]{{12}})\.json", key)
    return int(found[1]) if found else None


def author_of(key: str) -> tuple[Author, str] | None:
    """Read the author and the kind from the key of a contribution or a heartbeat."""
    kinds = "change|pass|model|done|sign"
    found = re.fullmatch(rf".*/({SITE_NAME})\.([0-9]{{1,9}})\.({kinds})\.json", key)
    return (Author(found[1], int(found[2])), found[3]) if found else None


def round_of(key: str) -> int | None:
    """Find the round that a key belongs to, if any."""
    found = re.match(r"(?:rounds|data|snapshots)/([0-9]{9,15})\b", key)
    return int(found[1]) if found else None
