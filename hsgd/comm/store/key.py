"""A run's key, held so that it is neither printed nor saved by accident."""

from __future__ import annotations

import hmac
import os
import re
from multiprocessing.context import get_spawning_popen

VARIABLE = "HSGD_KEY"


class Key:
    """256 secret bits. ``secret`` is ``None`` in a key that has been through a pickle.

    It is no dataclass and has no ``__dict__``, since tools that log settings look into those.
    """

    __slots__ = ("secret",)

    def __init__(self, secret: bytes | None) -> None:
        self.secret = secret

    def __repr__(self) -> str:
        return "Key(...)"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Key) and self.secret == other.secret

    def __hash__(self) -> int:
        return hash(Key)

    @classmethod
    def parse(cls, text: object, source: str = "key") -> Key:
        """Read 64 hexadecimal digits. An error names their ``source``, and never repeats them."""
        if isinstance(text, Key):
            return text
        if not isinstance(text, str):
            raise TypeError(f"{source} must be a string, got {type(text).__name__}")
        if not re.fullmatch("[0-9a-fA-F]{64}", text := text.strip()):
            fault = "other characters" if len(text) == 64 else f"{len(text):,} characters"
            raise ValueError(
                f"{source} must be 64 hexadecimal digits, but has {fault}. "
                "`openssl rand -hex 32` makes a key"
            )
        return cls(bytes.fromhex(text))

    def __reduce__(self) -> tuple[type[Key], tuple[bytes | None]]:
        # Trainers pickle their settings into checkpoints. Only a child that multiprocessing is
        # starting gets the secret, which is also the rule for that module's own key.
        return Key, (self.secret if get_spawning_popen() else None,)

    def __deepcopy__(self, _: object) -> Key:
        return self


def secret_of(given: str | Key | None) -> bytes | None:
    """Return the secret of the key that was given, or else that of the environment's, if any."""
    key = None if given is None else Key.parse(given)
    if key is not None and key.secret is not None:
        return key.secret
    # An empty variable is an error too: a secret that failed to load must not mean "no key".
    if VARIABLE in os.environ:
        return Key.parse(os.environ[VARIABLE], VARIABLE).secret
    if key is not None:
        raise ValueError(
            f"these settings were pickled, which leaves their key out: set {VARIABLE}, or "
            "construct Sites in this process"
        )
    return None


def fingerprint(given: str | Key | None) -> str:
    """Return a text by which processes can compare their keys, and which does not reveal them."""
    secret = secret_of(given)
    return "" if secret is None else hmac.digest(secret, b"hsgd fingerprint", "sha256")[:8].hex()
