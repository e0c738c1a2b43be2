"""The owner's orders, such as a pause or a rewind, and how records take them up.

Orders are numbered documents. One acts when a record has taken it, so all sites obey it at the same
round. The leader of the next round does that. Where no round is coming, or the order replaces the
model, anyone may write a record of kind "control", which has no parts.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Sequence

from msgspec.structs import replace

from hsgd.comm.store import documents, keeping, naming
from hsgd.comm.store.bucket import Damaged
from hsgd.comm.store.documents import (
    Control,
    Order,
    Record,
    control_after,
    next_round,
    turns_after,
)
from hsgd.comm.store.history import History
from hsgd.comm.store.store import Store

_log = logging.getLogger("hsgd")
_REMEMBERED_ORDERS = 100
#: An order that cannot be read is ``None``. It is counted and not obeyed.
Orders = Sequence[Order | None]


def read_orders(store: Store, first: int) -> list[Order | None]:
    """Read the orders from this number on."""
    found = list[Order | None]()
    while True:
        try:
            if (order := store.read(naming.order_key(first + len(found)), Order)) is None:
                return found
            found.append(order)
        except Damaged as error:
            _log.warning("an order is not obeyed: %s", error)
            found.append(None)


def pending_after(store: Store, last: Record | None) -> list[Order | None]:
    """Read the orders that no record up to this one has taken."""
    return read_orders(store, control_after(last).orders)


def needs_own_record(orders: Orders) -> bool:
    """Whether these orders void the parts that sites have brought to the round."""
    return any(order is not None and order.verb == "rewind" for order in orders)


def obeyed(last: Record | None, orders: Orders) -> Control:
    """Return the control of the record after ``last``, if that takes these orders."""
    control, round_ = control_after(last), next_round(last)
    for order in filter(None, orders):
        site = {order.site} if order.site else set()
        match order.verb:
            case "pause" | "resume":
                control = replace(control, paused=order.verb == "pause")
            case "stop":
                control = replace(control, stopped=True, paused=False)
            case "reopen":
                control = replace(control, stopped=False, finished=False)
            case "evict":
                evicted, trusted = {*control.evicted} | site, {*control.trusted} - site
                control = replace(control, evicted=sorted(evicted), trusted=sorted(trusted))
            case "admit":
                control = replace(control, evicted=sorted({*control.evicted} - site))
            case "trust":
                control = replace(control, trusted=sorted({*control.trusted} | site))
            case "quorum":
                control = replace(control, quorum=order.to or 0)
            case "rewind":
                control = replace(control, rewound_at=round_, finished=False)
    rounds = [*control.rounds, *[round_] * len(orders)][-_REMEMBERED_ORDERS:]
    return replace(control, orders=control.orders + len(orders), rounds=rounds)


def commit(history: History, last: Record | None, orders: Orders, writer: str) -> Record | None:
    """Try to write a control record after ``last``, and return the record that the round has."""
    record = control_record(history, last, orders, writer)
    return history.store.write_once(naming.record_key(record.round), record)


def control_record(history: History, last: Record | None, orders: Orders, writer: str) -> Record:
    """Make a record with no parts, which follows ``last`` and takes these orders."""
    orders = [order if _can_be_obeyed(history, last, order) else None for order in orders]
    rewinds = [order.to for order in orders if order is not None and order.verb == "rewind"]
    restores = rewinds[-1] if rewinds else None
    source = last if restores is None else history.pin(restores).last
    size, count = last.unsaved if last else (0, 0)
    return Record(
        round=next_round(last),
        turns=turns_after(source),
        kind="control",
        leader=writer,
        parts=[],
        absent=last.absent if last else {},
        # After a rewind a new site would load two snapshots, so another is due at once.
        unsaved=(size if restores is None else 2**52, count + 1),
        run=history.run.id,
        totals=source.totals if source else documents.Totals(),
        time=time.time(),
        control=obeyed(last, orders),
        restores=restores,
        sound=source.sound if source else {},
        suspects=last.suspects if last else {},
        candidates=last.candidates if last else None,
        drift=last.drift if last and restores is None else {},
    )


def _can_be_obeyed(history: History, last: Record | None, order: Order | None) -> bool:
    """A rewind to a state that is gone would leave a record that no site can get past.

    A site that was frozen may also come here in a round that is long over. The rewind's pin may
    then be released, or be of a later round. Its record is void, but must still be readable.
    """
    if order is None or order.verb != "rewind":
        return True
    if order.to is None or order.to > next_round(last):
        return False
    if not (is_kept := keeping.has_whole_pin(history, order.to)):
        _log.warning("a rewind is not obeyed: the store no longer has round %d", order.to)
    return is_kept
