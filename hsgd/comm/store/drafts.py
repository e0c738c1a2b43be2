"""A round's mean, begun while its parts are still going up, so that links are busy both ways.

Each of the last round's sites announces its contribution before it uploads. The last round's
holders then publish a *draft* of the mean file by file, and the sites fetch those as they come. The
draft counts only if the record has exactly those parts and slices. Otherwise it is ignored.
"""

from __future__ import annotations

from collections.abc import Sequence

import msgspec

from hsgd.comm.store import naming
from hsgd.comm.store.documents import COMBINER, Contribution, Record, Slice, next_round
from hsgd.comm.store.store import Store

#: A holder reads each site's announcement, which pays only if it sums this much of each part.
_LEAST_SLICE_BYTES = 2**17


def is_due_after(last: Record | None) -> bool:
    """Whether the next round is drafted. That pays only if parts go up in many files."""
    if last is None or last.kind != "change" or not last.slices:
        return False
    if last.candidates is not None:  # The next round draws other sites.
        return False
    holders = 1 if last.slices[0].holder == COMBINER else len(last.parts)
    is_large = last.parts[0].size >= holders * _LEAST_SLICE_BYTES
    return is_large and files_in(last.parts[0]) > holders


def files_in(part: Contribution) -> int:
    """Count the files that one rank has cut its stream into."""
    return max((-(-stream.size // stream.file_bytes) for stream in part.streams), default=0)


def is_combiners(last: Record | None) -> bool:
    """Whether the combiner alone drafts the next round, so that a site's rounds need not wait."""
    return last is not None and is_due_after(last) and last.slices[0].holder == COMBINER


def announce(store: Store, round_: int, contribution: Contribution) -> bool:
    """Tell the holders what this site is about to upload. False if it has announced another."""
    return store.write_once(_key(round_, contribution), contribution) == contribution


def is_as_announced(contribution: Contribution, announced: Contribution) -> bool:
    """Whether all that a draft depends on has stayed as it was, since the part was sent ahead."""
    names = (
        "abstains",
        "weight",
        "steps",
        "samples",
        "data",
        "frozen",
        "edits",
        "gradient",
        "has_zeros",
    )
    return all(getattr(contribution, name) == getattr(announced, name) for name in names)


def announced(store: Store, last: Record, earlier: Contribution) -> Contribution | None:
    """Read what the job that had an ``earlier`` part in the last round has announced."""
    found = store.read(_key(next_round(last), earlier), Contribution)
    return found if found and found.token == earlier.token and found.streams else None


def expected_after(last: Record, parts: Sequence[Contribution]) -> Record:
    """Make the record that a draft of these announced parts counts on."""
    return msgspec.structs.replace(
        last, round=next_round(last), turns=last.turns + 1, parts=[*parts], is_drafted=True
    )


def holds(last: Record | None, parts: Sequence[Contribution], slices: Sequence[Slice]) -> bool:
    """Whether a round with these parts and slices is the one that was drafted."""
    if last is None or not is_due_after(last) or slices != last.slices:
        return False
    jobs = [(part.site, part.token) for part in parts if part.is_announced]
    return len(jobs) == len(parts) and jobs == [(part.site, part.token) for part in last.parts]


def _key(round_: int, contribution: Contribution) -> str:
    return f"{naming.folder('data', round_)}/{contribution.site}.announced.json"
