"""The owner's side of orders: giving one, and listing those that were given."""

from __future__ import annotations

from datetime import datetime, timezone

from hsgd.comm.store import naming, orders
from hsgd.comm.store.documents import Order, Record, control_after
from hsgd.comm.store.history import History
from hsgd.errors import SyncError
from hsgd.run.facts import PastOrder
from hsgd.run.watching import Watcher

#: The name under which a record that no site has written stands.
_OWNER = "owner"


def give(order: Order, history: History, watcher: Watcher) -> None:
    """Write an order, and also the record that takes it, unless a site's next round will."""
    store, last = history.store, watcher.newest()
    number, began = control_after(last).orders, store.clock.now()
    while store.claim(naming.order_key(number), order) != order:
        number += 1
    is_urgent = order.verb in ("rewind", "quorum")
    # The sites may be quicker to write each record, but then theirs takes the order.
    while (control := control_after(last := watcher.newest())).orders <= number:
        is_halted = control.paused or control.stopped or control.finished
        if not (is_urgent or is_halted) and watcher.sees_a_site_training():
            return
        if store.clock.now() - began > store.timeout:
            raise SyncError("the order is in the store, but no record has taken it")
        if pending := orders.pending_after(store, last):
            orders.commit(history, last, pending, _OWNER)


def past_orders(history: History, last: Record | None) -> list[PastOrder]:
    """List the orders that can be read. ``last`` is the newest record."""
    control, given = control_after(last), orders.read_orders(history.store, 0)
    rounds: list[int | None] = [0] * (control.orders - len(control.rounds))
    rounds += [record + 1 for record in control.rounds] + [None] * len(given)
    return [
        PastOrder(
            verb=order.verb,
            time=datetime.fromtimestamp(min(order.time, 2**35), timezone.utc),
            round=round_,
            site=order.site,
            to=order.to,
        )
        for order, round_ in zip(given, rounds, strict=False)
        if order is not None
    ]
