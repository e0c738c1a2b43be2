"""The form of an encrypted object, and of its name. See docs/security.md.

An object is a header and then segments, each sealed with AES-256-GCM, so that a range can be read
and checked alone. Every write has a key of its own, derived from the run's, the header and the
object's name. A segment's nonce is its number. So a segment opens only in its own place.
"""

from __future__ import annotations

import functools
import hmac
import io
import secrets
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF, HKDFExpand

from hsgd.comm.store.faults import Damaged
from hsgd.comm.store.pieces import Bytes, Pieces

SEGMENT_BYTES, _TAG_BYTES, _NONCE_BYTES, _NAME_TAG_BYTES = 2**14, 16, 12, 12
_STRIDE = SEGMENT_BYTES + _TAG_BYTES
_MAGIC = b"hsgd\0\0\0\1"
# The magic, the writer, the number of its write, the plain size and a salt.
_HEADER = struct.Struct("<8s8sQQ16s")
HEADER_SPAN = 0, _HEADER.size


class Version(NamedTuple):
    """Which write made an object: a token of the process that wrote it, and a rising number."""

    writer: bytes
    number: int


class Cipher:
    """Seals and opens the objects of the one run that has this ``salt``.

    Attributes:
        check: is stored in the clear, and tells a wrong key from a damaged object.
    """

    def __init__(self, secret: bytes, salt: bytes) -> None:
        derived = HKDF(SHA256(), 80, salt, b"hsgd store 1").derive(secret)
        self._for_objects, self._for_names = derived[:32], derived[32:64]
        self.check = derived[64:].hex()

    def signed(self, key: str) -> str:
        """Add a tag to an object's name, so that a listing alone shows who could have made it."""
        tag = hmac.digest(self._for_names, key.encode(), "sha256")[:_NAME_TAG_BYTES]
        return f"{key}.{tag.hex()}"

    def verified(self, name: str) -> str | None:
        """Undo ``signed``, or return ``None`` if the tag is wrong."""
        key = name.rpartition(".")[0]
        return key if hmac.compare_digest(self.signed(key).encode(), name.encode()) else None

    def seal(self, key: str, data: Bytes, version: Version) -> Pieces:
        """Encrypt an object for its place, a segment at a time as it is sent.

        A whole second copy would cost more time in page faults than AES takes.
        """

        def make() -> Iterator[Bytes]:
            header = _HEADER.pack(_MAGIC, *version, len(data), secrets.token_bytes(16))
            aead, plain = self._aead(key, header), memoryview(data)
            yield header
            for number in range(_segments(len(data))):
                segment = plain[number * SEGMENT_BYTES : (number + 1) * SEGMENT_BYTES]
                yield aead.encrypt(_nonce(number), segment, None)

        return Pieces(sealed_size(len(data)), make)

    def open(self, key: str, sealed: Bytes) -> tuple[bytes, Version]:
        """Decrypt a whole object, or raise ``Damaged``."""
        header, view = sealed[: _HEADER.size], memoryview(sealed)
        _, size = _parsed(key, header)
        if len(sealed) != sealed_size(size):
            raise _forged(key)
        segments = {at: view[slice(*stored_span(at))] for at in range(_segments(size))}
        (data,), version = self.open_spans(key, header, segments, [(0, size)])
        return data, version

    def open_spans(
        self,
        key: str,
        header: Bytes,
        segments: Mapping[int, Bytes],
        spans: Sequence[tuple[int, int]],
    ) -> tuple[list[bytes], Version]:
        """Decrypt these plain spans from the ``segments_of`` them, or raise ``Damaged``."""
        (version, size), aead = _parsed(key, header), self._aead(key, bytes(header))

        @functools.lru_cache(1)  # Many small tensors may follow each other in one segment.
        def opened(number: int) -> memoryview:
            try:
                return memoryview(aead.decrypt(_nonce(number), segments[number], None))
            except InvalidTag:
                raise _forged(key) from None

        def plain(start: int, stop: int) -> bytes:
            # A BytesIO hands over what was written into it as bytes, without a copy.
            result = io.BytesIO(bytes(max(stop - start, 0)))
            for number in segments_of([(start, stop)]):
                offset = number * SEGMENT_BYTES
                result.write(opened(number)[max(start - offset, 0) : stop - offset])
            return result.getvalue()

        opened(min(segments))  # This proves the header, and so the size at which spans are cut.
        return [plain(start, min(stop, size)) for start, stop in spans], version

    def _aead(self, key: str, header: bytes) -> AESGCM:
        return AESGCM(HKDFExpand(SHA256(), 32, header + key.encode()).derive(self._for_objects))


def sealed_size(size: int) -> int:
    """Count the stored bytes of an object of ``size`` plain ones."""
    return _HEADER.size + size + _TAG_BYTES * _segments(size)


def plain_size(key: str, stored: int) -> int:
    """Undo ``sealed_size``, or raise ``Damaged`` if no object is stored in so many bytes."""
    body = stored - _HEADER.size
    size = body - _TAG_BYTES * -(-body // _STRIDE)
    if size < 0 or sealed_size(size) != stored:
        raise _forged(key)
    return size


def segments_of(spans: Sequence[tuple[int, int]]) -> list[int]:
    """Number the segments that hold these plain spans, in order, each once."""
    runs = (range(a // SEGMENT_BYTES, -(-b // SEGMENT_BYTES)) for a, b in spans if a < b)
    return sorted({number for run in runs for number in run})


def stored_span(number: int) -> tuple[int, int]:
    """Say where a segment is stored. An object's last one may end sooner."""
    return _HEADER.size + number * _STRIDE, _HEADER.size + (number + 1) * _STRIDE


def _parsed(key: str, header: Bytes) -> tuple[Version, int]:
    """Read a header. It can be trusted only once a segment has opened under it."""
    if len(header) != _HEADER.size or header[: len(_MAGIC)] != _MAGIC:
        raise Damaged(f"{key} fails authentication: it is not encrypted")
    _, writer, number, size, _ = _HEADER.unpack(header)
    return Version(writer, number), size


def _forged(key: str) -> Damaged:
    return Damaged(f"{key} fails authentication: it was changed, or made for another place or run")


def _segments(size: int) -> int:
    """An empty object has one segment too, so that it has a tag."""
    return max(-(-size // SEGMENT_BYTES), 1)


def _nonce(number: int) -> bytes:
    return number.to_bytes(_NONCE_BYTES, "big")
