"""The store's JSON documents. See docs/formats.md."""

from __future__ import annotations

from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct, field, structs

from hsgd.schedule.numbers import COMBINER as COMBINER
from hsgd.schedule.numbers import SITE_NAME

VERSION = 2

Count = Annotated[int, Meta(ge=0, le=2**53)]
Figure = Annotated[float, Meta(ge=0, le=1e300)]
Name = Annotated[str, Meta(pattern=rf"\A{SITE_NAME}\Z")]
Samples = list[tuple[Count, Count]]
#: The sites that a round draws from, each with its latest ``interval`` and ``step_seconds``.
Candidates = dict[str, tuple[Count, Figure]]
#: A pseudo-gradient; whole models, at the end; or only the word that a site is out of data.
Kind = Literal["change", "model", "done"]
Verb = Literal["pause", "resume", "stop", "reopen", "evict", "admit", "trust", "quorum", "rewind"]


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
    """A safetensors file in the store, and what it holds."""

    key: Annotated[str, Meta(pattern=r"\A(data|start)/\w+/\w[\w.-]*\Z")]
    size: Count
    entries: list[Entry]


class Stream(Struct, frozen=True, omit_defaults=True):
    """Bytes that lie in a series of files, with a checksum after each ``frame`` of them.

    Attributes:
        key: what the keys of its files begin with.
        table: names the document that lists the entries in its first ``size`` bytes. All rounds of
            a fragment share that, so records do not grow with the number of tensors.
        file_bytes: how many of its bytes each file holds.
        sample: the entries that follow those.
    """

    key: Annotated[str, Meta(pattern=r"\Adata/\w+/\w[\w.-]*\Z")]
    size: Count
    frame: Annotated[int, Meta(ge=2**9, le=2**20)]
    file_bytes: Annotated[int, Meta(ge=2**9, le=2**26)]
    table: Annotated[str, Meta(pattern=r"\A[0-9a-f]{0,32}\Z")] = ""
    sample: list[Entry] = []

    def __post_init__(self) -> None:
        if self.file_bytes % self.frame:
            raise ValueError("a stream's files must hold whole frames")

    @property
    def total(self) -> int:
        """Its bytes, with the sample's."""
        return max([self.size, *(entry.stop for entry in self.sample)])


class Slice(Struct, frozen=True, array_like=True):
    """Who combines a share of a round's parts. The shares follow each other, sized by weight.

    A holder that is too slow for a flat spectrum says that it ``flattens`` nothing.
    """

    holder: Name
    weight: Annotated[int, Meta(ge=1, le=2**20)]
    flattens: bool = True


class SentGradient(Struct, frozen=True, array_like=True):
    """Says that a part has a mean gradient of this fragment, for drift correction.

    Attributes:
        term_round: the round of the last gain in its site's term, or ``None`` if it renews that.
        inexact_at: the last round in which its site made a slice whose gains do not add up to zero.
    """

    fragment: Count
    term_round: Count | None
    inexact_at: int = -1


class DriftAccount(Struct, frozen=True, array_like=True):
    """The sites whose terms for one fragment, gained ``since`` a round, add up to zero.

    Attributes:
        sites: the round of each one's last gain, and its weight.
        feedback: a checksum of who keeps the mean gradient's error feedback, or 0 if nobody does.
    """

    since: Count
    sites: dict[str, tuple[Count, Figure]]
    feedback: Count = 0


class Contribution(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What one site brings to a round. Its ``streams``, one for each rank, are its *part*.

    Attributes:
        files: its part in format 1.
        upload_speed: the bytes a second at which that went up, or 0 if it was too quick to tell.
        is_announced: whether it was written ahead of its upload too, for a draft of the mean.
        round_seconds: what its last round took it, without waiting for later sites.
        queued_seconds: how long before that the round had waited for the one ahead of it.
        token: drawn by each job, so that it can tell its own from that of the job before it.
        layout: a checksum of how the site shards its tensors.
        frozen: the parameters that it has frozen.
        progress: if it is done, the steps that it has taken, in turns.
        saving: whether it is still writing a snapshot.
        run: the run's id. It is empty in format 1, which also lacks all that follows.
        steps: those that lie behind its change.
        turn_steps: those of the turn that has just ended.
        new_steps: those that no earlier record has counted.
        run_steps: the run's count before this round, as the site has it.
        samples: those that lie behind its change, if the site draws them with ``SharedBatches``.
        data: the name of the data set that it draws so.
        trained: by data set, the samples of its new steps, numbered through all epochs.
        interval: the steps that its levels give a turn, each of which takes ``step_seconds``.
        rates: its inner rate as constructed, and at the turn's first and last step.
        first_batches: a checksum of the inputs of its job's first steps.
        optimizer: the name of its inner optimizer's class.
        lengths: the Euclidean lengths of its changes, by fragment's number and for "buffers".
        anchor_length: that of the anchors which those changes start from.
        sketch: a round, and a sketch of its gradient after that round as little-endian float32.
        abstains: its model is not finite. It counts for the quorum and takes the result, but has no
            part.
        aggregates: its site takes the level's aggregate of buffers too, as earlier releases do not.
        passes: it abstains since it was not drawn.
        gradient: under drift correction, if it has taken steps.
        edits: the values of the parameters that its script has edited. Their mean over the parts
            that have them replaces the round's result.
        has_zeros: it may have left values as they are, which the round must then not move.
    """

    site: Name
    token: str
    kind: Kind
    weight: Annotated[float, Meta(gt=0, le=1e300)]
    files: list[File] = []
    streams: list[Stream] = []
    upload_speed: Figure = 0.0
    is_announced: bool = False
    round_seconds: Figure = 0.0
    queued_seconds: Figure = 0.0
    layout: Count = 0
    frozen: list[str] = []
    progress: Figure = 0.0
    saving: bool = False
    abstains: bool = False
    run: str = ""
    steps: Count = 0
    turn_steps: Count = 0
    new_steps: Count = 0
    run_steps: Count = 0
    samples: Count | None = None
    data: str = ""
    trained: dict[str, Samples] = {}
    interval: Count = 0
    step_seconds: Figure = 0.0
    rates: tuple[Figure, Figure, Figure] | None = None
    sketch: tuple[Count, Annotated[bytes, Meta(max_length=2**14)]] | None = None
    first_batches: Count = 0
    workers: Count = 0
    optimizer: str = ""
    lengths: dict[str, Figure] = {}
    anchor_length: Figure = 0.0
    aggregates: bool = False
    passes: bool = False
    gradient: SentGradient | None = None
    edits: list[File] = []
    has_zeros: bool = False

    @property
    def size(self) -> int:
        """The bytes of its part."""
        return sum(file.size for file in self.files) + sum(each.total for each in self.streams)


class SiteTotals(Struct, frozen=True, array_like=True):
    """The steps that records have taken from a site's jobs, and the first job's first batches."""

    steps: Count = 0
    first_batches: Count = 0


class Totals(Struct, frozen=True, kw_only=True):
    """What the run has done up to and with a round.

    Attributes:
        steps: the run's count. Each round adds its contributors' longest turn.
        samples: how many ``SharedBatches`` has given to committed steps.
        trained: by data set, which those are.
    """

    steps: Count = 0
    samples: Count = 0
    trained: dict[str, Samples] = {}
    sites: dict[str, SiteTotals] = {}


class Order(Struct, frozen=True, omit_defaults=True):
    """What the run's owner has asked for, at ``time`` by the owner's clock.

    It is about a ``site``, or gives the quorum or the round ``to`` which the run is to go.
    """

    verb: Verb
    time: Figure
    site: Name | None = None
    to: Count | None = None


class Control(Struct, frozen=True, omit_defaults=True):
    """What all orders so far amount to.

    Attributes:
        orders: how many the records have taken, and ``rounds`` which records took the latest.
        finished: the sites have ended with their exact mean, and have not trained since.
        trusted: the sites whose parts are never left out for their length.
        quorum: if not 0, it replaces every site's own.
        rewound_at: the round whose record last rewound the run, or -1.
    """

    orders: Count = 0
    rounds: list[Count] = []
    paused: bool = False
    stopped: bool = False
    finished: bool = False
    evicted: list[str] = []
    trusted: list[str] = []
    quorum: Count = 0
    rewound_at: int = -1


class Length(Struct, frozen=True, array_like=True):
    """A change's Euclidean length, and the steps behind it."""

    length: Annotated[float, Meta(gt=0, le=1e300)]
    steps: Count


class SoundLengths(Struct, frozen=True, array_like=True):
    """The longest sound change of each of the latest rounds, and the most that their median was."""

    recent: Annotated[list[Length], Meta(min_length=1)]
    peak: Length


class Record(Struct, frozen=True, kw_only=True):
    """A round's one outcome.

    Attributes:
        kind: a round of kind "control" has no parts, and only takes orders.
        turns: the rounds of kind "change" so far, this one included. Fragments take turns by it.
        leader: the site that wrote it.
        mean: if given, the parts were combined into these files, and nobody else needs them.
        slices: if given, their holders combine the parts, and nobody else needs those.
        is_drafted: whether the mean is the draft that the holders began before this record.
        lateness: by site, the seconds after the first part at which the leader saw its own.
        refused: by site, what was wrong with its part.
        absent: the sites that are not waited for, for as long as their heartbeats show this mark.
        unsaved: the bytes and rounds that a new site would replay.
        writers: the sites that are to write a snapshot after this round, a share each.
        run: the run's id, and ``totals`` its steps and samples. Format 1 lacks all from here on.
        time: when it was written, by its writer's clock. Only people read it.
        restores: the pinned round whose model and outer state the run takes up again.
        sound: what parts are judged by, under the keys of ``Contribution.lengths``.
        suspects: the sites whose last part was far out of line, each with that part's round.
        candidates: under participation, those of the next round. If it is empty, all contribute.
        drift: under drift correction, the accounts by fragment's number.
    """

    round: Count
    turns: Count
    kind: Literal["change", "model", "control"]
    leader: Name = field(name="closer")
    parts: list[Contribution]
    mean: list[File] | None = None
    slices: list[Slice] = []
    is_drafted: bool = False
    lateness: dict[str, Figure] = {}
    refused: dict[str, str] = {}
    absent: dict[str, str] = {}
    unsaved: tuple[Count, Count] = (0, 0)
    writers: list[Name] = []
    run: str = ""
    totals: Totals | None = None
    time: Figure = 0.0
    control: Control = field(default_factory=Control)
    restores: Count | None = None
    sound: dict[str, SoundLengths] = {}
    suspects: dict[str, Count] = {}
    candidates: Candidates | None = None
    drift: dict[str, DriftAccount] = {}

    def __post_init__(self) -> None:
        if bool(self.parts) == (self.kind == "control"):
            raise ValueError(f"a record of kind {self.kind} cannot have {len(self.parts)} parts")

    def part_of(self, site: str) -> Contribution | None:
        """Find the part under this name, whichever job has made it."""
        return next((part for part in self.parts if part.site == site), None)

    def applies_to(self, own: Contribution) -> bool:
        """Whether the job that brought this can take the round as its own: it lost nothing."""
        is_in = any(part.token == own.token for part in self.parts)
        return self.kind == own.kind and (is_in or own.abstains)


class Snapshot(Struct, frozen=True):
    """The state that all sites share, after the round of ``last``.

    A pin is a snapshot too. Its files may hold an earlier state, and then it names the rounds to
    ``replay`` on that.
    """

    files: list[File]
    last: Record | None = None
    replay: list[Count] = []


class TensorFacts(Struct, frozen=True):
    """What all sites must agree on about one tensor.

    Attributes:
        role: "parameter", "base" for one that never travels, or a buffer's rule.
        place: of a parameter, its fragment, the outer optimizer's group, and whether it is a hidden
            matrix that is flattened.
        keys: its keys in the model's state dict.
        crc: of the base, a checksum of its values.
    """

    name: str
    role: str
    shape: tuple[Count, ...]
    dtype: str
    place: tuple[Count, Count, bool] | None = None
    keys: list[str] = []
    crc: Count = 0


class RunSpec(Struct, frozen=True, kw_only=True):
    """What the founder has fixed for the whole run.

    Attributes:
        id: the founder's token.
        rule: what of the last level must be the same on all sites.
        base: the files of the tensors that never travel.
        start: the state before the first round.
        quorum: the founder's, which binds all sites.
        compact: the founder's, as ``Sites`` describes it.
        draw_key: the founder's seed, last level's number and interval, by which sites are drawn.
    """

    version: int = VERSION
    id: Annotated[str, Meta(pattern=r"\A\w{1,64}\Z")]
    rule: dict[str, Any]
    tensors: list[TensorFacts]
    base: list[File]
    start: Snapshot
    quorum: Annotated[int, Meta(ge=1, le=2**53)] = 1
    compact: bool = False
    draw_key: tuple[Annotated[int, Meta(ge=0)], Count, Count] = (0, 0, 1)


class FirstCandidates(Struct, frozen=True):
    """The sites that the first round draws from."""

    sites: list[Name]


class Copy(Struct, frozen=True):
    """A site's values of a module that no round reaches. It has no ``files`` while they go up."""

    weight: Annotated[float, Meta(gt=0, le=1e300)]
    files: list[File] | None = None


class Beginning(Struct, frozen=True):
    """Written by the first site to take a step, so that weights may be loaded until then.

    ``run`` takes the place of the founder's description, if that site had loaded other weights.
    """

    run: RunSpec | None = None


class Lease(Struct, frozen=True, array_like=True):
    """The samples that one of a site's jobs holds. Its ``is_last`` lease needs no more rounds."""

    job: Count
    held: Samples = []
    is_last: bool = False


class Leases(Struct, frozen=True):
    """Who is to train on which of a data set's samples, beside those that are done."""

    done: Samples = []
    leases: dict[str, Lease] = {}


class Heartbeat(Struct, kw_only=True):
    """What a site says of itself, which it rewrites every ``beat_seconds``.

    Attributes:
        state: it is "paused" by its own hours, or "held" while the whole run is paused.
        round: the one that it works towards.
        returns: how often it has caught up.
        contributed: the last round that it had a part in.
        ticks: rises while the site is at work, and stands still if only its heartbeat lives.
        has_work: whether its model holds steps that no round has taken up.
        draws: by the name of a data set, its key and its samples in all epochs.
        planned_steps: the count at which its trainer will end, if that is known.
        is_stuck: whether it has stood still for longer than its timeout.
        turn_left: the share of its turn that it has yet to train.
        flattens: of the combiner, whether it is quick enough to flatten the spectrum of the means.
        inexact_at: of the combiner, as in ``SentGradient``.
        time: when it was written, by the site's clock. The protocol does not read it.
    """

    token: str
    state: Literal["joining", "training", "uploading", "paused", "held", "left"] = "joining"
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
    run: str = ""
    ticks: Count = 0
    has_work: bool = False
    draws: dict[str, tuple[str, Count]] = {}
    planned_steps: Count = 0
    is_stuck: bool = False
    turn_left: Annotated[float, Meta(ge=0, le=1)] = 1.0
    flattens: bool = False
    inexact_at: int = -1
    time: Figure = 0.0

    @property
    def mark(self) -> str:
        """Changes when the site restarts or catches up, and so should be waited for again."""
        return f"{self.token}/{self.returns}"


class Author(NamedTuple):
    """One job under a site's name. ``job`` rises each time that another takes the name."""

    site: str
    job: int

    def __str__(self) -> str:
        return f"{self.site}.{self.job}"


def next_round(last: Record | None) -> int:
    """Number the round that follows this record, or the first."""
    return 0 if last is None else last.round + 1


def turns_after(last: Record | None) -> int:
    """Count the turns that have been held up to this record."""
    return 0 if last is None else last.turns


def control_after(last: Record | None) -> Control:
    """Say what the orders up to this record amount to."""
    if last is None:
        return Control()
    # Format 1 shows the end only by the record's kind.
    return structs.replace(last.control, finished=True) if last.kind == "model" else last.control
