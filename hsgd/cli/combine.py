"""`hsgd combine`: work out the rounds' means beside the bucket."""

from __future__ import annotations

import signal
import sys
from argparse import Namespace

import torch

from hsgd.cli import devices
from hsgd.cli.flags import UsageError
from hsgd.cli.store_access import address_from


def combine(flags: Namespace) -> None:
    """Serve one run until it ends. On SIGTERM it says that it has left, so that no site waits."""
    devices.require(flags.device, 1)
    try:
        store = address_from(flags, flags.store).open(flags.timeout)
    except (ImportError, ValueError) as error:
        raise UsageError(str(error)) from None
    from hsgd.sites.combiner import Combiner, await_run

    before = signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        print("Waiting for the run.", flush=True)
        combiner = Combiner(store, await_run(store), torch.device(flags.device))
        print("Combining.", flush=True)
        print(f"The run has ended. {combiner.serve():,} rounds were combined here.")
    finally:
        signal.signal(signal.SIGTERM, before)
