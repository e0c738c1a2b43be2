"""How a command opens the store that it was given."""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path

from hsgd.cli.flags import UsageError
from hsgd.comm.store.key import Key, secret_of
from hsgd.comm.store.options import settings_for
from hsgd.run.run import Run
from hsgd.sites.settings import Address


def address_from(flags: Namespace, store: str) -> Address:
    """Complete a URL or folder with the flags' options and key."""
    options = {option.name: option.value for option in flags.store_option or ()}
    try:
        key = None if flags.key_file is None else _key_in(flags.key_file)
        # The variables are read again on opening. A slip in one is a usage error, and shows now.
        secret_of(key)
        settings_for(store, options)
    except ValueError as error:
        raise UsageError(str(error)) from None
    return Address(store, options, key)


def run_from(flags: Namespace, store: str) -> Run:
    """Open the run there, from outside."""
    address = address_from(flags, store)
    try:
        return Run(address.store, store_options=address.options, key=address.key)
    except (ImportError, ValueError) as error:
        raise UsageError(str(error)) from None


def _key_in(path: Path) -> Key:
    """Errors leave out the path, which may be the key itself, given by mistake."""
    try:
        with path.open(errors="replace") as file:
            return Key.parse(file.read(4096), "the text in --key-file")
    except OSError as error:
        raise ValueError(f"--key-file cannot be read: {error.strerror}") from None
