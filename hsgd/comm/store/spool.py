"""Room for a round's bytes that does not count towards a site's memory."""

from __future__ import annotations

import contextlib
import io
import shutil
import tempfile
import threading
import weakref
from typing import Any

from hsgd.errors import SyncError

_MOST_IN_MEMORY = 2**25


class Spool:
    """Keeps bytes until they are read back. Any thread may use it.

    They lie in an unnamed temporary file if many are ``expected``, and if the disk has room for
    those. The operating system then caches that file in memory as far as it can spare any.
    """

    def __init__(self, expected: int) -> None:
        self._file: Any = io.BytesIO()
        with contextlib.suppress(OSError):  # A machine may have no temporary folder.
            if _MOST_IN_MEMORY < expected < shutil.disk_usage(tempfile.gettempdir()).free / 4:
                self._file = tempfile.TemporaryFile(prefix="hsgd-round-")  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()

    def append(self, data: bytes | memoryview) -> int:
        """Keep these bytes, and return where they begin."""
        with self._lock:
            try:
                start = self._file.seek(0, io.SEEK_END)
                self._file.write(data)
            except OSError as error:
                raise SyncError(f"a round's bytes do not fit into TMPDIR: {error}") from None
        return start

    def read_into(self, start: int, out: memoryview) -> None:
        """Fill ``out`` with the bytes from ``start`` on."""
        with self._lock:
            self._file.seek(start)
            self._file.readinto(out)
