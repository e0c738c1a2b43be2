"""A round's mean, begun while its parts are still going up, so that links are busy both ways.

Each site announces its contribution before it uploads. If all sites of the last round do, the
combiner publishes a *draft* of their mean file by file, and the sites fetch those as they come. The
draft counts only if the record then has exactly those parts. Otherwise the mean is made afresh.
"""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Sequence

import msgspec

from hsgd.comm.store import documents
from hsgd.comm.store.bucket import Damaged
from hsgd.comm.store.documents import COMBINER, Contribution, Draft, Record, Slice
from hsgd.comm.store.store import Store


def is_due_after(last: Record | None) -> bool:
    """Whether the next round is drafted. That costs requests, which only a slow link pays back."""
    if last is None or last.kind != "change":
        return False
    has_combiner = any(each.holder == COMBINER for each in last.slices)
    return has_combiner and any(part.upload_speed for part in last.parts)


def announce(store: Store, round_: int, contribution: Contribution) -> None:
    """Tell the combiner what this site is about to upload."""
    store.write(_announcement_key(round_, contribution), contribution)


def announced(store: Store, round_: int, earlier: Contribution) -> Contribution | None:
    """Read what the job that made an ``earlier`` contribution has announced for this round."""
    return store.read(_announcement_key(round_, earlier), Contribution)


def begin(store: Store, expected: Record) -> bool:
    """Say that a draft for this record is under way. False if another combiner has begun one."""
    own = Draft(_digest(expected.parts), expected.slices)
    return store.write_once(_draft_key(expected.round), own) == own


def slices_for(store: Store, round_: int, parts: Sequence[Contribution]) -> list[Slice]:
    """Return the draft's slices if there is a draft of exactly these parts, and otherwise none."""
    with contextlib.suppress(Damaged):
        if (draft := store.read(_draft_key(round_), Draft)) and draft.digest == _digest(parts):
            return draft.slices
    return []


def _digest(parts: Sequence[Contribution]) -> str:
    """These two fields are filled in after the upload, and have no bearing on the mean."""
    before = [msgspec.structs.replace(part, upload_speed=0.0, saving=False) for part in parts]
    return hashlib.sha256(msgspec.json.encode(before)).hexdigest()


def _announcement_key(round_: int, contribution: Contribution) -> str:
    job = hashlib.sha256(contribution.token.encode()).hexdigest()[:16]
    return f"{documents.folder('data', round_)}/{contribution.site}.{job}.announced.json"


def _draft_key(round_: int) -> str:
    return f"{documents.folder('data', round_)}/draft.json"
