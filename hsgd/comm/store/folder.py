"""Writes an object into a folder so that it outlasts a power cut. obstore flushes nothing."""

from __future__ import annotations

import errno
import os
import secrets
from collections.abc import Iterable
from pathlib import Path

from hsgd.comm.store.faults import Refused, Unreachable
from hsgd.comm.store.pieces import Bytes

_REFUSALS = errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.ENOSPC, errno.EDQUOT


def write(root: Path, key: str, pieces: Iterable[Bytes], replace: bool, flush: bool) -> bool:
    """Write an object whole or not at all. Return whether it has taken the key.

    Its bytes reach the disk before it has a name, and its name before this returns. So a record
    that is written after its parts never outlasts them.
    """
    path = root / key
    # obstore leaves names of this form out of its listings.
    partial = path.with_name(f"{path.name}#{secrets.randbits(63)}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("xb") as file:
                file.writelines(pieces)
                if flush:
                    file.flush()
                    os.fsync(file.fileno())
            has_taken = _named(partial, path, replace)
        finally:
            partial.unlink(missing_ok=True)
        # Another site may have made a folder on the way, and not have flushed it yet.
        for folder in Path(key).parents if flush and has_taken else ():
            _flush_folder(root / folder)
    except OSError as error:
        # A missing folder is worth a retry: another site has just removed it, as it was empty.
        kind = Refused if error.errno in _REFUSALS else Unreachable
        raise kind(f"{key} cannot be written in {root}: {error.strerror}") from None
    return has_taken


def _named(partial: Path, path: Path, replace: bool) -> bool:
    try:
        (os.replace if replace else os.link)(partial, path)
    except FileExistsError:
        return False
    return True


def _flush_folder(folder: Path) -> None:
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except FileNotFoundError:  # The object has been removed already.
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some shared file systems cannot.
            raise
    finally:
        os.close(descriptor)
