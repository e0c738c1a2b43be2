"""Finding a class's live instances, for what a script has made but not handed over."""

from __future__ import annotations

import gc
from collections.abc import Callable
from itertools import chain, starmap
from typing import TypeVar

T = TypeVar("T")


def instances_of(base: type[T], is_wanted: Callable[[type], bool] = bool) -> list[T]:
    """List the live instances of the wanted ones among a class and its subclasses."""
    # The list of all objects has the tuples that other threads are still filling, and such a thread
    # fails with a SystemError if it runs meanwhile. These lazy iterators make, read and drop that
    # list without a line of Python between, so no other thread gets a turn.
    in_use = {*map(id, map(type, chain.from_iterable(starmap(gc.get_objects, [()]))))}
    # The search takes longer with each class, and torch alone has hundreds of modules.
    kinds = {id(kind): kind for kind in _family(base) if id(kind) in in_use and is_wanted(kind)}
    return [e for e in gc.get_referrers(*kinds.values()) if id(type(e)) in kinds] if kinds else []


def _family(base: type) -> list[type]:
    children: list[type] = type.__subclasses__(base)
    return [base, *(kind for child in children for kind in _family(child))]
