"""What a run sent, beside what all-reduce at every step would have sent."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from hsgd.schedule.hierarchy import Hierarchy

_NAMES = ("inside groups", "between groups")


def traffic_by_level(
    hierarchy: Hierarchy,
    steps: int,
    gradient_bytes: float,
    sent: Sequence[float],
    store: bool = False,
) -> list[dict[str, Any]]:
    """In a ring all-reduce, each worker sends 2(n-1)/n gradients a step to the next worker."""
    workers = hierarchy.workers
    per_link = steps * gradient_bytes * 2 * (workers - 1) / workers
    ring = [hierarchy.meeting_level(worker, (worker + 1) % workers) for worker in range(workers)]
    names = [*[_NAMES[0]] * (len(sent) - 1), _NAMES[1]] if len(sent) > 1 else ["between workers"]
    if store:
        names = [*["inside the site"] * (len(sent) - 1), "to the store"]
    return [
        {"name": name, "bytes": int(sent[at]), "all_reduce_bytes": round(ring.count(at) * per_link)}
        for at, name in enumerate(names)
    ]


def traffic_lines(levels: Sequence[dict[str, Any]], measuring_bytes: float) -> list[str]:
    lines = [f"{'MB sent':<16}{'H-SGD':>10}{'per-step all-reduce':>22}"]
    for level in levels:
        ours, theirs = level["bytes"], level["all_reduce_bytes"]
        saving = f"   {theirs / ours:.1f}x" if ours and theirs else ""
        lines.append(f"{level['name']:<16}{ours / 1e6:>10,.1f}{theirs / 1e6:>22,.1f}{saving}")
    return [*lines, f"{'evaluating, etc.':<16}{measuring_bytes / 1e6:>10,.1f}"]
