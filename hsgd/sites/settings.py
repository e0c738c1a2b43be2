"""What a user says to join a run across sites."""

from __future__ import annotations

import importlib.util
import os
import re
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from hsgd.comm.store.key import Key, secret_of
from hsgd.errors import SyncError, require_int, require_positive
from hsgd.schedule.numbers import COMBINER, SITE_NAME

if TYPE_CHECKING:
    from hsgd.comm.store.store import Store


@dataclass(frozen=True)
class Address:
    """Where a run's store is, and what it takes to open it. See ``Sites`` for the three."""

    store: Any = field(repr=False)
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    key: str | Key | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "key", None if self.key is None else Key.parse(self.key))

    def open(self, timeout: float, create: bool = True) -> Store:
        """Connect to the store. A folder that is missing is made, if it may ``create`` one.

        Raises ``MismatchError`` if the key, or the lack of one, does not fit the run there.
        """
        secret = secret_of(self.key)
        require_extra(*["cryptography"] * (secret is not None))
        from hsgd.comm.store.bucket import ObjectBucket
        from hsgd.comm.store.keyed import KeyedBucket
        from hsgd.comm.store.store import Store

        try:
            stored = ObjectBucket(checked_address(self.store), self.options, timeout, create)
        except OSError as error:
            raise SyncError(f"the store cannot be opened: {error}") from None
        store = Store(bucket := KeyedBucket(stored, secret), timeout)
        store.start(bucket.settle)
        return store


@dataclass(frozen=True)
class Sites:
    """For ``HSGD(sites=...)``: its last level spans separate jobs, which meet in an object store.

    Args:
        store: the run's own place: a URL such as ``s3://bucket/run-7``, ``gs://`` or ``az://``, a
            folder, or one of obstore's stores.
        name: this site's: up to 63 letters, digits, dots, hyphens and underscores.
        quorum: the fewest sites that make a round. The founder's binds all sites, as a minimum.
        grace: for how long a round that has its quorum waits for the other active sites.
        stale_after: what a frozen site has learnt is dropped once it has missed more periods.
        snapshot_after: a snapshot is written when a new site would have to replay this many times
            its size. Raise it where rounds fill the link.
        compact: trade a little exactness for the link. ``finish()`` sends changes in 4 or 8 bits
            a value, outer momentum is kept in 16 bits, and the spectrum is flattened before the
            mean is coded. The founder chooses: by default, if ``"auto"`` has found a slow link.
        store_options: for ``obstore.store.from_url``, such as ``endpoint``. Credentials may go
            here, or in the provider's environment variables. ``HSGD_STORE_OPTIONS`` adds to them.
        key: 64 hexadecimal digits, with which all in the store is encrypted and authenticated.
            The default is ``HSGD_KEY``, if that is set. A pickle of these settings leaves it out.

    >>> Sites("s3://bucket/run-7", "oslo", quorum=2).name
    'oslo'
    """

    store: Any = field(repr=False)
    name: str
    _: KW_ONLY
    quorum: int
    grace: timedelta = timedelta(seconds=30)
    stale_after: int = 4
    snapshot_after: float = 1.0
    compact: bool | None = None
    store_options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    key: str | Key | None = field(default=None, repr=False)

    @property
    def address(self) -> Address:
        """The store, with its options and its key."""
        return Address(self.store, self.store_options, self.key)

    def __post_init__(self) -> None:
        object.__setattr__(self, "store", checked_address(self.store))
        object.__setattr__(self, "key", self.address.key)
        if not isinstance(self.name, str):
            raise TypeError(f"a site's name must be a string, got {self.name!r}")
        if not re.fullmatch(SITE_NAME, self.name) or ".." in self.name:
            raise ValueError(
                "a site's name is a letter or digit, and then up to 62 more, or single dots, "
                f"hyphens or underscores; got {self.name[:80]!r}"
            )
        if self.name == COMBINER:
            raise ValueError(f"the name {COMBINER!r} is the combiner's")
        require_int("quorum", self.quorum, 1)
        if not isinstance(self.compact, bool | None):
            raise TypeError(f"compact must be True, False or None, got {self.compact!r}")
        require_int("stale_after", self.stale_after, 0)
        require_positive("snapshot_after", self.snapshot_after)
        if not isinstance(self.grace, timedelta):
            raise TypeError(f"grace must be a datetime.timedelta, got {self.grace!r}")
        require_positive("grace, in seconds,", self.grace.total_seconds())
        if not isinstance(self.store_options, Mapping):
            raise TypeError("store_options must be a dict")


def is_store(place: str | os.PathLike[str]) -> bool:
    """Tell a run's store from a folder of checkpoints."""
    return "://" in str(place) or os.path.isfile(
        os.path.expanduser(os.path.join(place, "run.json"))
    )


def checked_address(store: Any) -> Any:
    """Return a store's address, unless it is of no kind that we know or holds a secret."""
    if isinstance(store, os.PathLike):
        return os.path.abspath(os.path.expanduser(store))
    if not isinstance(store, str):
        if not type(store).__module__.startswith("obstore"):
            raise TypeError(f"store must be a URL, a folder or obstore's, got {type(store)}")
        return store
    if not store or store.startswith("memory:"):
        raise ValueError("store must be a URL or a folder that all sites can reach")
    if "://" in store and re.search(r"[?#]|://[^/]*:[^/]*@", store):
        raise ValueError("a store's URL may hold no password and no query: use store_options")
    return store


def require_extra(*also: str) -> None:
    """Say how to install the packages that sites need, if they are missing."""
    if not all(map(importlib.util.find_spec, ("obstore", "msgspec", *also))):
        raise ImportError('training across sites needs the sites extra: pip install "hsgd[sites]"')
