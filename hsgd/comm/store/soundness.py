"""Telling a sick site's part from a sound one, by the lengths of the changes.

A part is left out if it is far longer than the other sites' *and* than the run's recent ones. The
first spares all sites whose rate rises together. The second spares a site whose data always pulls
harder. But new data can pull harder too, so it takes one more sign: the site's rate is far above
the others', or the run has never soundly moved that far. Of a site that the run has not heard yet,
not even that says much, so there the change must be beyond what any data explains.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from hsgd.comm.store.documents import Contribution, Heartbeat, Length, Record, SoundLengths
from hsgd.comm.store.totals import go_by_samples, totals_after

#: A change that is so many times as long as another is far longer. If the site's rate is that far
#: above the others', less is enough.
FAR, _FAR_AT_A_HIGH_RATE = 10.0, 3.0
#: A change that is up to so many times the run's peak has a precedent.
_ABOVE_THE_PEAK = 3.0
#: With no other site's change to compare with, the run's recent ones count as so much longer.
_ALONE = 3.0
#: No data explains a change that is so much longer than the others.
_ABSURD = 1e4
_RECENT_ROUNDS = 8
#: A worker may weigh so many times as much as one that has the default weight.
_HEAVIEST = 1000.0
BUFFERS = "buffers"


class Verdict(NamedTuple):
    """What a round's record says of its parts.

    Attributes:
        faults: by site, why its part is left out.
        sound: the record's ``sound``, and ``suspects`` likewise.
    """

    faults: dict[str, str]
    sound: dict[str, SoundLengths]
    suspects: dict[str, int]


def judge(
    last: Record | None, parts: Sequence[Contribution], trusted: Sequence[str], has_company: bool
) -> Verdict:
    """Find the parts that are far out of line, and add the others to the run's sound history.

    Without the ``has_company`` of other live sites, a site is the whole run, and its word counts.
    """
    sound, suspects = dict(last.sound) if last else {}, dict(last.suspects) if last else {}
    known, faults = totals_after(last).sites, dict[str, str]()
    # Suspects come last, and vouch for nobody, so that two sick sites cannot cover for each other.
    for part in sorted(parts, key=lambda part: part.site in suspects):
        is_suspect = part.site in suspects
        if part.site in trusted or not (has_company or is_suspect):
            continue
        unheard = {part.site, *suspects, *(faults if is_suspect else ())}
        others = [other for other in parts if other.site not in unheard]
        for key in part.lengths:
            case = _Case(part, others, key, sound.get(key), part.site in known, is_suspect)
            if (times := case.excess()) is not None:
                what = "its buffers have" if key == BUFFERS else "its model has"
                rate = ", at a far higher rate than the others'" * case.has_a_high_rate()
                faults[part.site] = (
                    f"it is far out of line: {what} moved {times:.3g} times as far as is usual"
                    + rate
                )
    passed = [part for part in parts if part.site not in faults]
    for key in {key for part in passed if part.kind == "change" for key in part.lengths}:
        if lengths := [length for part in passed if (length := _length_of(part, key))]:
            sound[key] = _extended(sound.get(key), max(lengths, key=_per_root_of_steps))
    for part in passed:
        suspects.pop(part.site, None)
    suspects |= dict.fromkeys(faults, 0 if last is None else last.round + 1)
    return Verdict(faults, sound, suspects)


def outweighs(one: Contribution | Heartbeat, other: Contribution | Heartbeat) -> bool:
    """Whether one site would take the model over from another that has been given no weight."""
    return other.weight == other.workers and one.weight > _HEAVIEST * max(one.workers, 1)


def too_heavy(parts: Sequence[Contribution]) -> dict[str, str]:
    """Find the parts whose weight must be a slip, where the mean goes by weights."""
    heavy = (part for part in parts if any(outweighs(part, other) for other in parts))
    faults = {part.site: f"its weight of {part.weight:g} would drown the others" for part in heavy}
    return {} if go_by_samples(parts) else faults


class _Case(NamedTuple):
    """One part's change to one fragment, or to the buffers, and all that it is compared with."""

    part: Contribution
    others: Sequence[Contribution]
    key: str
    sound: SoundLengths | None
    was_sound: bool
    is_suspect: bool

    def excess(self) -> float | None:
        """If the change is far out of line, say how many times as long as the usual one it is."""
        if (own := _length_of(self.part, self.key)) is None:
            return None
        theirs = [length for other in self.others if (length := _length_of(other, self.key))]
        far = _FAR_AT_A_HIGH_RATE if self.has_a_high_rate() else FAR
        # The buffers hold variances, which are squares.
        power = 2 if self.key == BUFFERS else 1
        # It passes if half of the others have moved about as far.
        over_others = statistics.median_low([_times(own, e) for e in theirs] or [math.inf])
        times = over_others if theirs else 0.0
        # A suspect whose rate is still high must not move further than the others. It has lost its
        # momentum, and a schedule may decay, so its change could soon pass for a recent one.
        if self.is_suspect and far < FAR and theirs:
            return times if times > 1 else None
        if self.sound is not None:
            over_recent = statistics.median_low([_times(own, e) for e in self.sound.recent])
            is_alone = not (theirs or self.is_suspect)
            times = over_recent / _ALONE if is_alone else min(over_others, over_recent)
        if times <= far**power:
            return None
        if self.sound is not None and (self.was_sound or self.is_suspect):
            has_a_sign = _times(own, self.sound.peak) > _ABOVE_THE_PEAK**power
        else:
            # It would wipe the model out, which the usual change hardly moves.
            anchor = 0.0 if self.key == BUFFERS else self.part.anchor_length
            has_a_sign = own.length > anchor > FAR * own.length / times or times > _ABSURD
        return times if has_a_sign or far < FAR else None

    def has_a_high_rate(self) -> bool:
        """Rates can be compared only under the same optimizer, and they do not move buffers."""
        alike = [e.rates for e in self.others if e.rates and e.optimizer == self.part.optimizer]
        if not (alike and self.part.rates) or self.key == BUFFERS:
            return False
        _, first, last = self.part.rates
        _, their_first, their_last = map(max, zip(*alike, strict=True))
        # Near a schedule's end the rate falls steeply within a turn, so like is compared with like.
        was_high = first > FAR * their_first > 0
        return (was_high and last >= FAR * their_last) or last > FAR * max(
            their_first, their_last
        ) > 0


def _length_of(part: Contribution, key: str) -> Length | None:
    return Length(length, part.steps) if (length := part.lengths.get(key)) else None


def _times(one: Length, other: Length) -> float:
    """Say how many times as long one change is, beyond what its number of steps explains.

    Steps add up if they agree, and as their root if they are noise. The kinder of the two counts.
    """
    steps = one.steps / other.steps if one.steps and other.steps else 1.0
    return one.length / other.length / max(steps, math.sqrt(steps), 1 / 8)


def _per_root_of_steps(change: Length) -> float:
    return change.length / math.sqrt(change.steps or 1)


def _extended(sound: SoundLengths | None, newest: Length) -> SoundLengths:
    """The peak follows the median, so that a site cannot drag it up by doubling each round."""
    recent = [*(sound.recent if sound else ()), newest][-_RECENT_ROUNDS:]
    median = sorted(recent, key=_per_root_of_steps)[len(recent) // 2]
    return SoundLengths(
        recent, max(sound.peak if sound else median, median, key=_per_root_of_steps)
    )
