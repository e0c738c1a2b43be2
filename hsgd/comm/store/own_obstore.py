"""Loads a copy of obstore's extension module that only hsgd uses.

obstore starts one runtime for the whole process, at its first request, and that runtime does not
survive ``fork``. Had a site started it, a forked loader worker that reads its data through obstore
would hang, or crash the site through the epoll set that the two then share. A second copy of the
library has a runtime of its own, and leaves the user's unstarted.
"""

from __future__ import annotations

import functools
import importlib.machinery
import importlib.util
import logging
import os
import sys
import threading
from pathlib import Path
from typing import Any

from obstore import _obstore

_log = logging.getLogger("hsgd")
# By process, since a lock that another thread holds during a fork is never released in the child.
_locks: dict[int, threading.Lock] = {}


def extension() -> Any:
    """Return this process's copy; or obstore's own, on systems whose loaders do not fork."""
    with _locks.setdefault(os.getpid(), threading.Lock()):
        return _of_process(os.getpid())


@functools.cache
def _of_process(_: int) -> Any:
    if sys.platform != "linux":
        return _obstore
    try:
        return _copy()
    except (OSError, ImportError, AttributeError) as error:
        _log.warning(
            "hsgd cannot load obstore apart from this program (%s). A DataLoader whose workers "
            'use obstore then needs multiprocessing_context="forkserver"',
            error,
        )
        return _obstore


def _copy() -> Any:
    # The descriptor stays open. The dynamic loader goes by the path, so a later copy needs another.
    descriptor = os.memfd_create("obstore")
    with open(descriptor, "wb", closefd=False) as file:
        file.write(Path(_obstore.__file__).read_bytes())
    path = f"/proc/self/fd/{descriptor}"
    loader = importlib.machinery.ExtensionFileLoader("_hsgd._obstore", path)
    spec = importlib.machinery.ModuleSpec(loader.name, loader, origin=path)
    # The library registers its submodules under obstore's name, over those of the user's copy.
    users = {name: sys.modules[name] for name in list(sys.modules) if name.startswith("obstore.")}
    try:
        loader.exec_module(module := importlib.util.module_from_spec(spec))
    finally:
        sys.modules.update(users)
    return module
