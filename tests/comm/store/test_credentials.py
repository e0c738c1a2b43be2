"""Credentials that come from a profile or a login, and are renewed."""

import hashlib
import json
import sys
from datetime import datetime, timedelta, timezone
from types import SimpleNamespace

import pytest

from hsgd import SyncError
from hsgd.comm.store import bucket, credentials
from hsgd.sites.settings import Address

URL = "s3://bucket/run"
pytestmark = pytest.mark.skipif(sys.version_info < (3, 11), reason="as obstore's providers need")


def write(home, name, text):
    (path := home / name).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def keys(name, profile="default"):
    return f"[{profile}]\naws_access_key_id={name}\naws_secret_access_key=secret-of-{name}\n"


@pytest.fixture
def boto3():
    pytest.importorskip("boto3")


@pytest.mark.slow
def test_a_profile_gives_keys_region_and_endpoint(boto3, server, tmp_path, monkeypatch):
    def signer(**options):
        Address(URL, server.place | options).open(20)
        return server.signed_by[-1]

    write(tmp_path, ".aws/credentials", keys("usual") + keys("named", "lab"))
    write(
        tmp_path, ".aws/config", "[profile lab]\nregion=eu-north-1\nendpoint_url=http://127.0.0.1:1"
    )
    assert "=usual/" in signer()
    monkeypatch.setenv("AWS_PROFILE", "lab")
    assert "=named/" in signer() and "/eu-north-1/" in signer()
    assert credentials.with_credentials(URL, {})["endpoint"] == "http://127.0.0.1:1"
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "variable")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "secret")
    assert "=variable/" in signer() and "=named/" in signer(profile="lab")
    with pytest.raises(SyncError, match=r"cannot be opened.*absent"):
        signer(profile="absent")


@pytest.mark.slow
def test_keys_that_are_renewed_on_disk_are_taken_up(boto3, server, tmp_path, monkeypatch):
    monkeypatch.setattr(bucket, "_RECONNECT_AFTER", 0)
    write(tmp_path, ".aws/credentials", keys("old"))
    (store := Address(URL, server.place).open(20)).put("a", b"1")
    server.answer = lambda r: (400, "ExpiredToken") if "=old/" in server.signed_by[-1] else None
    write(tmp_path, ".aws/credentials", keys("new"))
    store.put("a", b"2")
    assert "=new/" in server.signed_by[-1]


@pytest.mark.slow
def test_a_single_sign_on_is_used_and_renewed_before_it_expires(
    boto3, server, tmp_path, monkeypatch
):
    """The stand-in is the sign-on portal too. Its tokens last for less than botocore accepts."""
    soon, start = datetime.now(timezone.utc) + timedelta(minutes=5), "https://example.invalid"
    token = {"accessToken": "t", "expiresAt": "2999-01-01T00:00:00Z"}
    cache = write(
        tmp_path, f"sso/{hashlib.sha1(start.encode()).hexdigest()}.json", json.dumps(token)
    )
    monkeypatch.setattr("botocore.credentials.SSOProvider._SSO_TOKEN_CACHE_DIR", str(cache.parent))
    profile = f"sso_start_url={start}\nsso_region=us-east-1\nsso_account_id=1\nsso_role_name=r"
    write(tmp_path, ".aws/config", f"[default]\n{profile}")
    monkeypatch.setenv("AWS_ENDPOINT_URL_SSO", server.endpoint)
    monkeypatch.setattr(credentials, "_KEPT_FOR", timedelta(0))

    def grant(name):
        role = {"accessKeyId": name, "secretAccessKey": "s", "sessionToken": "t"}
        reply = {"roleCredentials": role | {"expiration": int(1000 * soon.timestamp())}}
        server.objects["credentials"] = json.dumps(reply).encode()

    grant("first")
    store = Address(URL, server.place).open(20)
    assert "=first/" in server.signed_by[-1]
    grant("second")
    store.put("a", b"")
    assert "=second/" in server.signed_by[-1]


def test_a_profile_without_boto3_names_the_extra(server, monkeypatch):
    monkeypatch.setattr(credentials, "_is_installed", lambda _: False)
    with pytest.raises(SyncError, match=r"hsgd\[aws\]"):
        Address(URL, server.place | {"profile": "lab"}).open(20)


def test_no_credentials_at_all_is_said_at_once(server):
    """obstore then asks for the machine's identity, which here is the stand-in's to refuse."""
    server.answer = lambda _: (503, "Unavailable")
    with pytest.raises(SyncError, match="refused: no credentials were found"):
        Address(URL, server.place | {"metadata_endpoint": server.endpoint}).open(20)


@pytest.mark.slow
def test_federated_google_credentials_are_exchanged_for_a_token(server, tmp_path, monkeypatch):
    pytest.importorskip("google.auth")
    from google.auth import identity_pool

    def refresh(self, *_):
        self.token, self.expiry = "federated", datetime(2999, 1, 1)

    monkeypatch.setattr(identity_pool.Credentials, "refresh", refresh)
    monkeypatch.setattr(identity_pool.Credentials, "get_project_id", lambda *_, **__: None)
    described = {
        "type": "external_account",
        "audience": "a",
        "subject_token_type": "jwt",
        "token_url": server.endpoint,
        "credential_source": {"file": str(write(tmp_path, "token", "t"))},
    }
    path = write(tmp_path, "google.json", json.dumps(described))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(path))
    assert "credential_provider" in credentials.with_credentials("gs://bucket/run", {})
    Address("gs://bucket/run", {"base_url": server.endpoint, "allow_http": True}).open(20)
    assert server.signed_by[-1] == "Bearer federated"


@pytest.mark.slow
def test_an_azure_login_gives_a_token_unless_a_key_is_set(server, monkeypatch):
    identity = pytest.importorskip("azure.identity")
    token = SimpleNamespace(token="login", expires_on=2**33)
    login = SimpleNamespace(get_token=lambda *_, **__: token)
    monkeypatch.setattr(identity, "DefaultAzureCredential", lambda: login)
    url, options = "az://box/run", server.place | {"account_name": "me"}
    assert "credential_provider" in credentials.with_credentials(url, options)
    Address(url, options).open(20)
    assert server.signed_by[-1] == "Bearer login"
    Address(url, options | {"account_key": "c2VjcmV0"}).open(20)
    assert server.signed_by[-1].startswith("SharedKey")
