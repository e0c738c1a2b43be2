"""A store that says no: at start-up that is final, and in mid-run it is an outage."""

import itertools

import pytest

from hsgd import Level, SyncError
from hsgd.comm.store import store as stores
from hsgd.comm.store.faults import scrubbed, secrets_in
from hsgd.sites.settings import Address
from tests.comm.store.s3_stand_in import SECRET
from tests.commands import wait_until
from tests.sites.site_jobs import Job, close, one_job, values

URL = "s3://bucket/run"


def site(options, **more):
    return Job(URL, "a", [Level(2)], quorum=1, sites={"store_options": options}, **more)


@pytest.mark.parametrize(
    ("kind", "status", "code"),
    [
        ("GET", 403, "SignatureDoesNotMatch"),
        ("GET", 301, "PermanentRedirect"),
        ("GET", 400, "AuthorizationHeaderMalformed"),
        ("GET", 404, "NoSuchBucket"),
        ("PUT", 403, "AccessDenied"),
        ("LIST", 403, "AccessDenied"),
        ("DELETE", 403, "AccessDenied"),
    ],
)
def test_at_start_up_a_refusal_is_final_and_names_its_code(server, kind, status, code):
    refused = []
    server.answer = lambda r: refused.append(r) or (status, code) if r.kind == kind else None
    with pytest.raises(SyncError, match=f"the store refused: .*{code}") as caught:
        site(server.options)
    assert len(refused) == 1 and SECRET not in str(caught.value)


def test_a_plain_http_endpoint_says_what_it_needs(server):
    with pytest.raises(SyncError, match=r"refused: .* needs allow_http"):
        site(server.options | {"allow_http": False})


def test_in_mid_run_refusals_are_waited_out(server):
    job, counts = site(server.options), {}
    job.train(2)

    def at_first(request):
        if next(counts.setdefault(request.kind, itertools.count())) < 2:
            return (403, "ExpiredToken") if request.kind != "PUT" else (404, "NoSuchBucket")

    server.answer = at_first
    close(job.train(4), values(one_job([Level(2)], [1], 6).mean_model()))
    job.optimizer.close()
    assert {"GET", "PUT", "LIST"} <= counts.keys()


def test_a_heartbeat_goes_on_after_a_404(server):
    job, beats = site(server.options, grace=0.1), []

    def once(request):
        if request.kind == "PUT" and "sign.json" in request.key:
            beats.append(request)
            return (404, "NoSuchKey") if len(beats) == 1 else None

    server.answer = once
    wait_until(lambda: len(beats) > 3, 30)
    job.optimizer.close()


def test_a_first_request_long_after_opening_is_in_mid_run(server, monkeypatch):
    """Such as the first upload of a rank that does not lead."""
    monkeypatch.setattr(stores, "_START_UP", 0)
    store, answers = Address(URL, server.options).open(60), [(403, "AccessDenied")]
    server.answer = lambda request: answers.pop() if answers and request.key == "run/a" else None
    store.put("a", b"1")
    assert not answers and server.objects["run/a"] == b"1"


def test_a_lasting_refusal_ends_in_an_error_that_has_no_password(server, caplog):
    options = server.options | {"endpoint": server.endpoint.replace("//", "//me:pass@")}
    (store := Address(URL, options).open(60)).put("a", b"")
    server.answer, store.timeout = lambda _: (403, "ExpiredToken"), 0.2
    with pytest.raises(SyncError, match=r"refused for 0.2 s: .*127.0.0.1.*ExpiredToken") as caught:
        store.put("a", b"")
    assert "this site waits" in caplog.text and "pass" not in f"{caught.value} {caplog.text}"


@pytest.mark.parametrize("password", ["hunter2", "hun@te?r2", "hun/te r2"])
def test_odd_passwords_stay_out_of_messages(password):
    url = f"https://me:{password}@example.invalid/bucket"
    said = scrubbed(f"Error performing GET {url}?sig=r2 in 1ms", secrets_in({"endpoint": url}))
    assert said == "Error performing GET https://example.invalid/bucket in 1ms"
