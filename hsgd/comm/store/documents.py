"""The store's format: its keys, and the JSON documents under them. See docs/store-format.md."""

from __future__ import annotations

import re
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct, field

from hsgd.schedule.numbers import SITE_NAME

VERSION = 1
RUN, HEARTBEATS, SNAPSHOTS = "run.json", "sites", "snapshots"
RECORD = "record.json"

Count = Annotated[int, Meta(ge=0, le=2**53)]
Figure = Annotated[float, Meta(ge=0, le=1e300)]
Name = Annotated[str, Meta(pattern=rf"\A{SITE_NAME}\Z")]
#: A pseudo-gradient; whole models, at the end; or only the word that a site is out of data.
Kind = Literal["change", "model", "done"]


class Entry(Struct, frozen=True, array_like=True):
    """A box of one tensor, and where its bytes lie in a file."""

    role: str
    tensor: str
    corner: tuple[Count, ...]
    shape: tuple[Count, ...]
    dtype: str
    start: Count
    stop: Count
    crc: Count


class File(Struct, frozen=True):
    key: Annotated[str, Meta(pattern=r"\A(data|start)/\w+/\w[\w.-]*\Z")]
    size: Count
    entries: list[Entry]


class Contribution(Struct, frozen=True, kw_only=True):
    """What one site brings to a round."""

    site: Name
    #: Drawn by each job, so that it knows its own offer from that of the job before it.
    token: str
    kind: Kind
    weight: Annotated[float, Meta(gt=0, le=1e300)]
    files: list[File] = []
    #: A checksum of how it shards its tensors.
    layout: Count = 0
    frozen: list[str] = []
    #: Of one that is done: its steps, in turns.
    progress: Figure = 0.0
    #: Whether it is still writing a snapshot.
    saving: bool = False


class Record(Struct, frozen=True, kw_only=True):
    """A round's one outcome."""

    round: Count
    #: The rounds of kind "change" so far, this one included. Fragments take turns by it.
    turns: Count
    kind: Literal["change", "model"]
    leader: Name = field(name="closer")
    parts: Annotated[list[Contribution], Meta(min_length=1)]
    #: If given, the parts were combined into these files, and nobody else needs them.
    mean: list[File] | None = None
    #: By site, the seconds after the first part at which the closer saw its own.
    lateness: dict[str, Figure] = {}
    refused: dict[str, str] = {}
    #: Who is not waited for, for as long as its sign shows this mark.
    absent: dict[str, str] = {}
    #: The bytes and rounds that a new site would replay.
    unsaved: tuple[Count, Count] = (0, 0)
    snapshot_by: Name | None = None

    def part_of(self, site: str) -> Contribution | None:
        return next((each for each in self.parts if each.site == site), None)


class Snapshot(Struct, frozen=True):
    """The state that all sites share, after the round of ``last``."""

    files: list[File]
    last: Record | None = None


class TensorFacts(Struct, frozen=True):
    name: str
    #: "parameter", "base" for one that never travels, or a buffer's rule.
    role: str
    shape: tuple[Count, ...]
    dtype: str
    #: Of a parameter: its fragment, the outer optimizer's group, and whether it is flattened.
    place: tuple[Count, Count, bool] | None = None
    #: Its keys in the model's state dict.
    keys: list[str] = []
    crc: Count = 0


class RunSpec(Struct, frozen=True, kw_only=True):
    version: int = VERSION
    #: The founder's token.
    id: str
    #: What of the last level must be the same on all sites.
    rule: dict[str, Any]
    tensors: list[TensorFacts]
    base: list[File]
    start: Snapshot


class Heartbeat(Struct, kw_only=True):
    """A site's own word on itself, which it rewrites as a heartbeat."""

    token: str
    state: Literal["joining", "training", "uploading", "paused", "left"] = "joining"
    #: The round that it works towards, and how often it has caught up.
    round: Count = 0
    returns: Count = 0
    beats: Count = 0
    beat_seconds: Annotated[float, Meta(gt=0, le=60)]
    weight: Figure = 0.0
    workers: Count = 1
    period: Count = 0
    step_seconds: Figure = 0.0
    contributed: Count | None = None
    missed: Count = 0

    @property
    def mark(self) -> str:
        return f"{self.token}/{self.returns}"


class Author(NamedTuple):
    site: str
    #: Rises each time that a job takes the name.
    job: int

    def __str__(self) -> str:
        return f"{self.site}.{self.job}"


def next_round(last: Record | None) -> int:
    return 0 if last is None else last.round + 1


def turns_after(last: Record | None) -> int:
    return 0 if last is None else last.turns


def folder(kind: Literal["rounds", "data"], round_: int) -> str:
    return f"{kind}/{round_:09d}"


def record_key(round_: int) -> str:
    return f"{folder('rounds', round_)}/{RECORD}"


def contribution_key(round_: int, author: Author, kind: str) -> str:
    return f"{folder('rounds', round_)}/{author}.{kind}.json"


def heartbeat_key(author: Author) -> str:
    return f"{HEARTBEATS}/{author}.sign.json"


def snapshot_key(round_: int, kind: Literal["json", "floor"] = "json") -> str:
    return f"{SNAPSHOTS}/{round_:09d}.{kind}"


def author_of(key: str) -> tuple[Author, str] | None:
    """Of an offer or a sign, with its kind."""
    found = re.fullmatch(rf".*/({SITE_NAME})\.([0-9]{{1,9}})\.(change|model|done|sign)\.json", key)
    return (Author(found[1], int(found[2])), found[3]) if found else None


def round_of(key: str) -> int | None:
    found = re.match(r"(?:rounds|data|snapshots)/([0-9]{9,15})\b", key)
    return int(found[1]) if found else None
