"""Finds the credentials that obstore would not: profiles, single sign-on and logins.

obstore itself takes keys from options and variables, and asks a container's or a machine's
identity. For the rest it has providers that wrap each cloud's own library.
"""

from __future__ import annotations

import importlib.util
import json
import os
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

from hsgd.comm.store.options import provider_of

#: obstore asks again five minutes before this is over, so once a minute. botocore renews a token a
#: quarter of an hour before it expires, and obstore's default would go on using it for 25 minutes.
_KEPT_FOR = timedelta(minutes=6)
_AWS_FILES = {
    "AWS_CONFIG_FILE": "~/.aws/config",
    "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials",
}
_GOOGLE_LOGIN = "~/.config/gcloud/application_default_credentials.json"
_GOOGLE_SCOPE = "https://www.googleapis.com/auth/devstorage.read_write"
#: With a setting that has one of these in its name, the user has chosen the credentials.
_CHOSEN = {
    "s3": ("access_key", "web_identity", "skip_signature"),
    "gcs": ("service_account", "bearer_token", "skip_signature"),
    "azure": ("key", "secret", "sas", "token", "msi", "client_id", "object_id", "credential_type",
              "use_azure_cli", "use_emulator", "skip_signature"),
}  # fmt: skip


def with_credentials(url: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Add a ``credential_provider`` to the arguments of ``from_url``, where one is needed."""
    settings, provider = dict(settings), provider_of(url)
    if provider is None or "credential_provider" in settings:
        return settings
    if provider == "s3" and "profile" in settings:
        return _of_aws(settings.pop("profile"), settings)
    prefix = {"s3": "AWS_", "gcs": "GOOGLE_", "azure": "AZURE_"}[provider]
    names = [*settings, *(name.lower() for name in os.environ if name.startswith(prefix))]
    if any(word in name for name in names for word in _CHOSEN[provider]):
        return settings
    if provider == "s3":
        return _of_aws(os.environ.get("AWS_PROFILE") or None, settings)
    return _of_google(settings) if provider == "gcs" else _of_azure(settings)


def _of_aws(profile: str | None, settings: dict[str, Any]) -> dict[str, Any]:
    files = (Path(os.environ.get(name, usual)).expanduser() for name, usual in _AWS_FILES.items())
    if profile is None and not (any(map(os.path.isfile, files)) and _is_installed("boto3")):
        return settings
    _require("boto3", "an AWS profile", "aws")
    import botocore.session
    from obstore.auth.boto3 import Boto3CredentialProvider

    session = botocore.session.Session(profile=profile)
    if session.get_credentials() is None:
        raise ValueError(f"the AWS profile {profile or 'default'!r} has no credentials")
    # As in AWS's own tools, a variable comes before the profile.
    variables = {
        "region": ("AWS_REGION", "AWS_DEFAULT_REGION"),
        "endpoint": ("AWS_ENDPOINT", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"),
    }
    own = session.get_scoped_config()
    for name, value in (("region", own.get("region")), ("endpoint", own.get("endpoint_url"))):
        if value and os.environ.keys().isdisjoint(variables[name]):
            settings.setdefault(name, value)
    return settings | {"credential_provider": Boto3CredentialProvider(session, ttl=_KEPT_FOR)}


def _of_google(settings: dict[str, Any]) -> dict[str, Any]:
    """obstore reads a service account's or a user's file, but no federated or impersonated one."""
    path = Path(os.environ.get("GOOGLE_APPLICATION_CREDENTIALS") or _GOOGLE_LOGIN).expanduser()
    if not path.is_file() or any("application_credentials" in name for name in settings):
        return settings
    if json.loads(path.read_text()).get("type") in ("service_account", "authorized_user"):
        return settings
    _require("google.auth", "this kind of Google credentials", "gcp")
    import google.auth
    from obstore.auth.google import GoogleCredentialProvider

    found, _ = google.auth.default(scopes=[_GOOGLE_SCOPE])
    return settings | {"credential_provider": GoogleCredentialProvider(found)}


def _of_azure(settings: dict[str, Any]) -> dict[str, Any]:
    if not _is_installed("azure.identity"):
        return settings
    from obstore.auth.azure import AzureCredentialProvider

    return settings | {"credential_provider": AzureCredentialProvider()}


def _is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:  # Its parent is missing.
        return False


def _require(module: str, what: str, extra: str) -> None:
    if not _is_installed(module):
        raise ImportError(f'{what} needs the {extra} extra: pip install "hsgd[{extra}]"')
