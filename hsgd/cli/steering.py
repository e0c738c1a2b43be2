"""`hsgd run`: steering a run across sites, and looking at its history."""

from __future__ import annotations

from argparse import Namespace

from hsgd.cli.flags import RUN_VERBS, UsageError
from hsgd.cli.store_access import run_from
from hsgd.run.facts import PastOrder


def steer(flags: Namespace) -> None:
    """Call the method of ``Run`` that the verb names."""
    verb, arguments = flags.verb, _arguments(flags.verb, flags.argument)
    run = run_from(flags, flags.store)
    try:
        result = getattr(run, "set_quorum" if verb == "quorum" else verb)(*arguments)
    except ValueError as error:
        raise UsageError(str(error)) from None
    if verb == "kept":
        print(*result)
    elif verb == "keep":
        print(result)
    elif verb != "release":
        orders = result if verb == "history" else run.history()[-1:]
        print(*map(order_line, orders), sep="\n")


def order_line(order: PastOrder) -> str:
    """Describe an order: its time, what it says, and when it acted."""
    words = " ".join(str(each) for each in (order.verb, order.site, order.to) if each is not None)
    acted = "acts with the next round" if order.round is None else f"in round {order.round or '?'}"
    return f"{order.time:%Y-%m-%d %H:%M:%S} UTC  {words}, {acted}"


def _arguments(verb: str, given: str | None) -> list[str | int]:
    wanted = RUN_VERBS[verb]
    if given is None and (not wanted or wanted.startswith("[")):
        return []
    if given is None or not wanted or not (wanted == "NAME" or given.isdecimal()):
        raise UsageError(f"expected: hsgd run URL {verb} {wanted}")
    return [given if wanted == "NAME" else int(given)]
