"""What a record adds up beside the weights: the run's steps, its samples, and each site's share.

The leader computes these from the last record and the parts. So one conditional put commits the
weights, the clock and the data together.
"""

from __future__ import annotations

from collections.abc import Sequence

from hsgd.comm.store.documents import Contribution, Record, SiteTotals, Totals
from hsgd.schedule import ranges

#: A fleet of spot machines may use ever new names, so only the latest are remembered.
_MOST_SITES = 1024


def totals_after(last: Record | None) -> Totals:
    """Return a record's totals. One of format 1 has none, and counts as the run's beginning."""
    return Totals() if last is None or last.totals is None else last.totals


def repeats_samples(part: Contribution, trained: dict[str, ranges.Ranges]) -> bool:
    """Whether a part has trained on samples that are among these already."""
    return any(ranges.overlap(own, trained.get(key, ())) for key, own in part.trained.items())


def add_up(last: Record | None, parts: Sequence[Contribution]) -> tuple[Totals, list[str]]:
    """Return the totals after a round, and the sites whose parts it must leave out.

    A part is left out if any of its samples is in a committed step, or in an earlier part. That
    happens when a site was taken for dead, and its samples were given to another.
    """
    before, repeating, counted = totals_after(last), [], []
    trained, sites = dict(before.trained), dict(before.sites)
    for part in parts:
        if repeats_samples(part, trained):
            repeating.append(part.site)
            continue
        counted.append(part)
        for key, own in part.trained.items():
            trained[key] = ranges.union(trained.get(key, ()), own)
        known = sites.pop(part.site, SiteTotals())
        first_batches = known.first_batches or part.first_batches
        sites[part.site] = SiteTotals(known.steps + part.new_steps, first_batches)
    # Format 1 has not counted steps, so the sites' own count goes on.
    steps = before.steps if last and last.totals else max(part.run_steps for part in parts)
    totals = Totals(
        steps=steps + max((part.turn_steps for part in counted), default=0),
        samples=before.samples + sum(ranges.size(e) for p in counted for e in p.trained.values()),
        trained=trained,
        sites=dict([*sites.items()][-_MOST_SITES:]),
    )
    return totals, repeating


def go_by_samples(parts: Sequence[Contribution]) -> bool:
    """Whether all sites draw from one data set, so that their weights do not matter."""
    all_draw = all(part.samples is not None for part in parts) and any(p.samples for p in parts)
    return all_draw and len({part.data for part in parts}) == 1


def shares_of(parts: Sequence[Contribution]) -> list[float]:
    """Weigh the parts: by their samples if all sites draw from one data set, and else by weight."""
    by_samples = go_by_samples(parts)
    sizes = [float(part.samples or 0) if by_samples else part.weight for part in parts]
    return [size / sum(sizes) for size in sizes]


def scales_of(parts: Sequence[Contribution], shares: Sequence[float]) -> list[float]:
    """Give each change the factor that makes it one of the contributors' mean number of steps.

    Otherwise a site that takes more steps would pull the optimum towards its own data (FedNova;
    Wang et al., 2020). A change with no steps behind it stays as it is.
    """
    counts = [part.steps if share else 0 for part, share in zip(parts, shares, strict=True)]
    if len(set(counts) - {0}) < 2:
        return [1.0] * len(parts)
    stepped = [(share, count) for share, count in zip(shares, counts, strict=True) if count]
    mean = sum(share * count for share, count in stepped) / sum(share for share, _ in stepped)
    return [mean / count if count else 1.0 for count in counts]
