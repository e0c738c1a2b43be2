"""Makes obstore's clients for an address. They limit silence, and not a transfer's length."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import obstore
from obstore.store import AzureStore, GCSStore, HTTPStore, LocalStore, S3Store

from hsgd.comm.store.credentials import with_credentials
from hsgd.comm.store.faults import Refused, scrubbed, secrets_in
from hsgd.comm.store.options import client_variables, settings_for
from hsgd.comm.store.own_obstore import extension

#: This ends a reply that trickles for ever. No link that can carry a run comes near it.
_LONGEST_REQUEST = timedelta(hours=2)
#: With how their variables begin.
_REMOTE = {S3Store: "aws_", GCSStore: "google_", AzureStore: "azure_", HTTPStore: ""}


class Client(NamedTuple):
    """What it takes to make a request.

    Attributes:
        library: the copy of obstore whose functions take these stores.
        store: for requests that have little to send. It gives up on a server that is silent.
        uploader: for the others. obstore counts the time of sending as silence, so this one waits.
        folder: the store's, if it is one.
        secrets: what no message may show.
    """

    library: Any
    store: Any
    uploader: Any
    folder: Path | None = None
    secrets: tuple[str, ...] = ()


def connect(where: Any, options: Mapping[str, Any], silence: float, create: bool) -> Client:
    """Make the clients for a URL, a folder or one of obstore's stores, or raise ``Refused``."""
    secrets = secrets_in(options)
    try:
        if isinstance(where, LocalStore):
            where = str(where.prefix or "/")
        if isinstance(where, str) and (where.startswith("file://") or "://" not in where):
            return _to_folder(Path(where.removeprefix("file://")).expanduser().absolute(), create)
        stores = extension()._store
        if isinstance(where, str):
            settings = settings_for(where, options)
            secrets = secrets_in(settings)
            make, arguments, settings = stores.from_url, [where], with_credentials(where, settings)
        elif kind := next((kind for kind in _REMOTE if isinstance(where, kind)), None):
            # The user's object has obstore's own limit of 30 s, and its runtime. So it is copied.
            arguments, settings = where.__getnewargs_ex__()
            settings.setdefault("client_options", client_variables(_REMOTE[kind]))
            make, secrets = getattr(stores, kind.__name__), secrets_in(settings)
        else:
            return Client(obstore, where, where)
        limit = timedelta(seconds=silence)
        quick, patient = (make(*arguments, **_limited(settings, own)) for own in (limit, None))
        return Client(extension(), quick, patient, None, tuple(secrets))
    except Exception as error:  # Each provider's library has errors of its own.
        raise Refused(scrubbed(str(error), secrets)) from None


def _to_folder(folder: Path, create: bool) -> Client:
    store = extension()._store.LocalStore(folder, automatic_cleanup=True, mkdir=create)
    return Client(extension(), store, store, folder)


def _limited(settings: Mapping[str, Any], silence: timedelta | None) -> dict[str, Any]:
    """Add our limits to the user's. ``Store`` retries too, so obstore gives up soon."""
    client = {"timeout": _LONGEST_REQUEST, **(settings.get("client_options") or {})}
    retries: dict[str, Any] = {"max_retries": 2}
    if silence is None:
        client.pop("read_timeout", None)
    else:
        client.setdefault("read_timeout", silence)
        retries["retry_timeout"] = silence / 2
    return {
        **settings,
        "client_options": client,
        "retry_config": settings.get("retry_config") or retries,
    }
