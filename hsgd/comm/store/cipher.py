"""The form of an encrypted object, and of its name. See docs/security.md.

An object is a header and then segments, each sealed with AES-256-GCM, so that a range can be read
and checked alone. Every write has a key of its own, derived from the run's, the header and the
object's name. A segment's nonce is its number. So a segment opens only in its own place.
"""

from __future__ import annotations

import hmac
import io
import secrets
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF, HKDFExpand

from hsgd.comm.store.bucket import Bytes, Damaged

SEGMENT_BYTES, _TAG_BYTES, _NONCE_BYTES, _NAME_TAG_BYTES = 2**18, 16, 12, 12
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

    def seal(self, key: str, data: Bytes, version: Version) -> memoryview:
        """Encrypt an object for its place."""
        header = _HEADER.pack(_MAGIC, *version, len(data), secrets.token_bytes(16))
        aead, plain = self._aead(key, header), memoryview(data)
        # NumPy asks for huge pages and clears nothing, which saves more time than AES takes.
        sealed = np.empty(sealed_size(len(data)), np.uint8).data
        sealed[: _HEADER.size] = header
        for number in range(_segments(len(data))):
            segment = plain[number * SEGMENT_BYTES : (number + 1) * SEGMENT_BYTES]
            place = sealed[_start(number) : _start(number + 1)]
            aead.encrypt_into(_nonce(number), segment, None, place)
        return sealed

    def open(self, key: str, sealed: Bytes) -> tuple[bytes, Version]:
        """Decrypt a whole object, or raise ``Damaged``."""
        header, body = bytes(sealed[: _HEADER.size]), memoryview(sealed)[_HEADER.size :]
        version, size = _parsed(key, header)
        if len(sealed) != sealed_size(size):
            raise _forged(key)
        return _decrypted(key, self._aead(key, header), 0, body), version

    def open_spans(
        self, key: str, header: bytes, stored: Sequence[tuple[tuple[int, int], Bytes]]
    ) -> tuple[list[tuple[int, bytes]], Version]:
        """Decrypt the bytes at some of ``stored_spans``. Return each with its plain offset."""
        (version, size), aead, opened = _parsed(key, header), self._aead(key, header), []
        for (start, stop), body in stored:
            if len(body) != min(stop, sealed_size(size)) - start:
                raise _forged(key)
            first = (start - _HEADER.size) // _STRIDE
            opened.append((first * SEGMENT_BYTES, _decrypted(key, aead, first, memoryview(body))))
        return opened, version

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


def stored_spans(spans: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
    """Find the stored bytes that hold these plain ones: whole segments, in order, each once."""
    runs: list[list[int]] = []
    for start, stop in sorted(span for span in spans if span[0] < span[1]):
        first, end = start // SEGMENT_BYTES, -(-stop // SEGMENT_BYTES)
        if runs and first <= runs[-1][1]:
            runs[-1][1] = max(runs[-1][1], end)
        else:
            runs.append([first, end])
    return [(_start(first), _start(end)) for first, end in runs]


def _decrypted(key: str, aead: AESGCM, first: int, body: memoryview) -> bytes:
    """Decrypt consecutive segments, of which the ``first`` has this number."""
    # A BytesIO hands over what was written into it as bytes, without a copy.
    result = io.BytesIO(bytes(plain_size(key, _HEADER.size + len(body))))
    with result.getbuffer() as plain:
        for at in range(_segments(len(plain))):
            segment = body[at * _STRIDE : (at + 1) * _STRIDE]
            with plain[at * SEGMENT_BYTES : (at + 1) * SEGMENT_BYTES] as place:
                try:
                    aead.decrypt_into(_nonce(first + at), segment, None, place)
                except InvalidTag:
                    raise _forged(key) from None
    return result.getvalue()


def _parsed(key: str, header: bytes) -> tuple[Version, int]:
    """Read a header. It can be trusted only once a segment has opened under it."""
    if len(header) != _HEADER.size or not header.startswith(_MAGIC):
        raise Damaged(f"{key} fails authentication: it is not encrypted")
    _, writer, number, size, _ = _HEADER.unpack(header)
    return Version(writer, number), size


def _forged(key: str) -> Damaged:
    return Damaged(f"{key} fails authentication: it was changed, or made for another place or run")


def _segments(size: int) -> int:
    """An empty object has one segment too, so that it has a tag."""
    return max(-(-size // SEGMENT_BYTES), 1)


def _start(number: int) -> int:
    return _HEADER.size + number * _STRIDE


def _nonce(number: int) -> bytes:
    return number.to_bytes(_NONCE_BYTES, "big")
