"""Settles whether a run has a key and whether this process holds it, before anything is written."""

from __future__ import annotations

import hmac
import secrets
from collections.abc import Callable, Sequence
from typing import Annotated, TypeVar

import msgspec

from hsgd.comm.store.bucket import Bucket, Unreachable
from hsgd.comm.store.key import VARIABLE
from hsgd.comm.store.naming import RUN
from hsgd.comm.store.pieces import Bytes, Contents
from hsgd.errors import MismatchError, SyncError

T = TypeVar("T")
KEY_FILE, _VERSION, _MOST_BYTES = "key.json", 1, 4096
_Hex = Annotated[str, msgspec.Meta(pattern=r"\A([0-9a-f]{2})*\Z")]


class _KeyFile(msgspec.Struct, frozen=True):
    """The run's salt, and a value that only its key derives from that. Without a key, neither."""

    version: int
    salt: _Hex = ""
    check: _Hex = ""


class KeyedBucket:
    """``stored`` as it is if there is no ``secret``, and encrypted if there is one.

    The first to write to a place fixes which it is, by a conditional put of ``key.json``. Sites
    with no key write that too, so that of two founders who differ, one stops before it has written
    anything. Every method raises ``MismatchError`` if the secret is not the run's.
    """

    def __init__(self, stored: Bucket, secret: bytes | None) -> None:
        self._stored, self._secret = stored, secret
        self._settled: Bucket | None = None

    def settle(self) -> Bucket | None:
        """Return the bucket to use, or ``None`` if nobody has written to the place yet."""
        if self._settled is None:
            found = self._key_file()
            if found is None and self._has_run():
                # Either it has just been founded, or a release that knew no keys has founded it.
                found = self._key_file() or _KeyFile(_VERSION)
            if found is not None:
                self._adopt(found)
        return self._settled

    def put(self, key: str, data: Contents) -> None:
        self._for_writing().put(key, data)

    def create(self, key: str, data: Contents) -> bool:
        return self._for_writing().create(key, data)

    def delete(self, keys: Sequence[str]) -> None:
        self._for_writing().delete(keys)

    def get(self, key: str, most: int) -> Bytes:
        return self._read(key, lambda bucket: bucket.get(key, most))

    def ranges(self, key: str, spans: Sequence[tuple[int, int]]) -> Sequence[Bytes]:
        return self._read(key, lambda bucket: bucket.ranges(key, spans))

    def size(self, key: str) -> int:
        return self._read(key, lambda bucket: bucket.size(key))

    def keys(self, folder: str) -> dict[str, str]:
        try:
            return self._read(folder, lambda bucket: bucket.keys(folder))
        except FileNotFoundError:
            return {}

    def _read(self, key: str, request: Callable[[Bucket], T]) -> T:
        if (bucket := self.settle()) is not None:
            return request(bucket)
        if self._secret is not None:
            raise FileNotFoundError(key)
        # An earlier release may have left objects before it founded a run. But what is found
        # may also be a founder's who has come meanwhile, with a key.
        found = request(self._stored)
        self.settle()
        return found

    def _for_writing(self) -> Bucket:
        if (bucket := self.settle()) is not None:
            return bucket
        own = _KeyFile(_VERSION)
        if self._secret is not None:
            from hsgd.comm.store.cipher import Cipher

            salt = secrets.token_bytes(32)
            own = _KeyFile(_VERSION, salt.hex(), Cipher(self._secret, salt).check)
        if self._stored.create(KEY_FILE, msgspec.json.encode(own)):
            self._adopt(own)
        if (bucket := self.settle()) is None:
            raise Unreachable(f"the store neither takes {KEY_FILE} nor shows one")
        return bucket

    def _adopt(self, found: _KeyFile) -> None:
        if self._secret is None:
            if found.salt:
                raise MismatchError(
                    f"the run in this store is encrypted, and no key was given: set {VARIABLE}, "
                    "or give key= or --key-file"
                )
            self._settled = self._stored
            return
        if not found.salt:
            raise MismatchError(
                "a key was given, but the run in this store has none. To encrypt a run, start it "
                f"in an empty place. To open this one, give no key and unset {VARIABLE}"
            )
        # Only a key needs the cryptography package.
        from hsgd.comm.store.cipher import Cipher
        from hsgd.comm.store.encrypted import EncryptedBucket

        cipher = Cipher(self._secret, bytes.fromhex(found.salt))
        if not hmac.compare_digest(cipher.check, found.check):
            raise MismatchError("the key is wrong: the run in this store has another")
        self._settled = self._settled or EncryptedBucket(self._stored, cipher)

    def _key_file(self) -> _KeyFile | None:
        try:
            found = msgspec.json.decode(self._stored.get(KEY_FILE, _MOST_BYTES), type=_KeyFile)
        except FileNotFoundError:
            return None
        except (ValueError, RecursionError) as error:
            raise SyncError(f"{KEY_FILE} is damaged: {error}") from None
        if found.version != _VERSION:
            raise SyncError(
                f"{KEY_FILE} has format {found.version}, but this hsgd reads {_VERSION}: "
                "upgrade hsgd"
            )
        return found

    def _has_run(self) -> bool:
        try:
            self._stored.size(RUN)
        except FileNotFoundError:
            return False
        return True
