"""How a command opens the store that it was given."""

from __future__ import annotations

from argparse import Namespace

from hsgd.cli.flags import UsageError
from hsgd.run.run import Run
from hsgd.sites.settings import Address


def address_from(flags: Namespace, store: str) -> Address:
    """Complete a URL or folder with the flags' options."""
    return Address(store, dict(flags.store_option or ()))


def run_from(flags: Namespace, store: str) -> Run:
    """Open the run there, from outside."""
    address = address_from(flags, store)
    try:
        return Run(address.store, store_options=address.options, key=address.key)
    except (ImportError, ValueError) as error:
        raise UsageError(str(error)) from None
