"""The metrics' keys and documents in a run's store. See docs/monitoring.md."""

from __future__ import annotations

import functools
import logging
import re
from collections.abc import Collection
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from hsgd.comm.store.bucket import Damaged
from hsgd.comm.store.store import MOST_DOCUMENT_BYTES, Store
from hsgd.errors import SyncError
from hsgd.schedule.numbers import SITE_NAME
from hsgd.telemetry.rounds import Row

VERSION = 1
_KEY = re.compile(rf"metrics/\w+/(?:sites/({SITE_NAME})|evaluations)/([0-9]{{1,12}})\.json")
#: A document may be replaced by a newer one between a listing and the request for it.
_MOST_LISTINGS = 5
_log = logging.getLogger("hsgd")


class _Versioned(Struct, frozen=True):
    version: int


class SiteMetrics(_Versioned, frozen=True):
    """All that the jobs under one site's name have published.

    Attributes:
        about: the newest job's workers, model and levels, for the planner.
    """

    about: dict[str, Any]
    rows: list[Row]


class Evaluations(_Versioned, frozen=True):
    """What processes that are no sites have logged: by name, pairs of a round and a value."""

    values: dict[str, list[tuple[int, float | None]]]


T = TypeVar("T", bound=_Versioned)


def site_folder(run: str, site: str) -> str:
    """Name the folder of a site's documents."""
    return f"metrics/{run}/sites/{site}"


def evaluations_folder(run: str) -> str:
    """Name the folder of the evaluators' documents."""
    return f"metrics/{run}/evaluations"


def key_in(folder: str, number: int) -> str:
    """Name a document. In each folder, the one with the highest number counts."""
    return f"{folder}/{number}.json"


def numbers_in(store: Store, folder: str) -> list[int]:
    """List the numbers of a folder's documents, in rising order."""
    return sorted(int(found[2]) for found in map(_KEY.fullmatch, store.keys(folder)) if found)


def read(store: Store, key: str, kind: type[T]) -> T | None:
    """Read a document, or return ``None`` if it is missing. A bad one raises ``Damaged``."""
    try:
        data = store.get(key, MOST_DOCUMENT_BYTES)
        if (version := msgspec.json.decode(data, type=_Versioned).version) != VERSION:
            raise SyncError(
                f"{key} has version {version}, but this hsgd reads version {VERSION}: upgrade hsgd"
            )
        return msgspec.json.decode(data, type=kind)
    except FileNotFoundError:
        return None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Damaged(f"{key} is damaged: {error}") from None


def read_all(
    store: Store, run: str, sites: Collection[str] | None = None
) -> tuple[dict[str, SiteMetrics], Evaluations]:
    """Read the documents of all sites, or of these, and the evaluators'.

    A damaged one is left out, and named in the ``hsgd`` log.
    """
    found: dict[str | None, Any] = {}

    def fetch(site: str | None, key: str) -> None:
        try:
            if document := read(store, key, SiteMetrics if site else Evaluations):
                found[site] = document
        except Damaged as error:
            _log.warning("some metrics are left out: %s", error)
            found[site] = None

    for _ in range(_MOST_LISTINGS):
        listed = filter(None, map(_KEY.fullmatch, store.keys(f"metrics/{run}")))
        keys = {match[1]: match[0] for match in sorted(listed, key=lambda match: int(match[2]))}
        wanted = [s for s in keys if s not in found and (s is None or sites is None or s in sites)]
        store.clock.together([functools.partial(fetch, site, keys[site]) for site in wanted])
        if all(site in found for site in wanted):
            break
    evaluations = found.pop(None, None) or Evaluations(VERSION, {})
    return {site: found[site] for site in sorted(filter(None, found)) if found[site]}, evaluations
