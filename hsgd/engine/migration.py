"""Opening what earlier releases have stored: their rules' state, and their pickles."""

from __future__ import annotations

import sys
from collections import Counter
from types import ModuleType
from typing import Any

import torch

from hsgd.comm.options import TransportOptions
from hsgd.comm.traffic import LevelTraffic
from hsgd.engine.group import GroupState
from hsgd.replica.base import Replicas
from hsgd.replica.weak_hook import WeakHook
from hsgd.schedule.hierarchy import Group, Hierarchy
from hsgd.schedule.level import Level

#: A model that was pickled whole holds our hooks, and a pickled configuration our plain values.
_PICKLED_NAMES: dict[str, dict[str, type]] = {
    "hsgd.averaging.loads": {"_Watcher": WeakHook},
    "hsgd.weak_hook": {"WeakHook": WeakHook},
    "hsgd.hierarchy": {"Group": Group, "Hierarchy": Hierarchy},
    "hsgd.level": {"Level": Level},
    "hsgd.schedule.level": {"SiteLevel": Level},
    "hsgd.traffic": {"LevelTraffic": LevelTraffic},
    "hsgd.transport.options": {"TransportOptions": TransportOptions},
}


def register_pickled_names() -> None:
    """Let ``pickle`` find these classes under the names by which it has stored them."""
    for module, classes in _PICKLED_NAMES.items():
        vars(sys.modules.setdefault(module, ModuleType(module))).update(classes)


def rules_from_version_1(state: GroupState, entry: dict[str, Any]) -> dict[str, Any]:
    """Convert one group's entry in version 1 of ``hsgd_options``.

    There each worker held one stretch of a fragment, which 0 ``chunks`` stands for, and a state
    that is loaded from it stays so. A round in flight numbered its buffers, and did not name them.
    """
    fragments = [own | {"chunks": 0 if own["tensors"] else None} for own in entry["fragments"]]
    flight = entry["in_flight"]
    if flight is not None:
        names = _buffer_names(state.context.replicas)
        order: Any = slice(None)
        if len(state.members) > 1:  # Their rows went child after child.
            order = torch.tensor([worker for child in state.children for worker in child]).argsort()
        flight = flight | {
            key: {names.get(name, name): rows[order] for name, rows in flight[key].items()}
            for key in ("before", "after")
        }
    return entry | {"fragments": fragments, "in_flight": flight}


def _buffer_names(replicas: Replicas) -> dict[str, str]:
    """Map the names of version 1, a rule that followed from the dtype and a count, to today's."""
    names, counts = {}, Counter[str]()
    for name, _, rule in (buffer for buffer in replicas.buffers if buffer.rule != "passing"):
        floating = "mean_with_infinities" if name in replicas.buffers.masks else "mean"
        then = "first" if rule == "first" else floating
        names[f"{then}/{counts[then]}"] = f"{rule}/{name}"
        counts[then] += 1
    return names
