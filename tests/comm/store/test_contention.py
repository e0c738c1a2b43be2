"""Sites that start together must not queue for the same keys."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from hsgd import Level, SyncError
from hsgd.comm.store import bucket, history
from hsgd.comm.store.bucket import Damaged
from hsgd.comm.store.documents import Entry, Stream
from hsgd.comm.store.tables import Tables
from hsgd.sites.settings import Address
from tests.comm.store.s3_stand_in import SILENT
from tests.sites.site_jobs import Job, close, one_job, values

URL = "s3://bucket/run"


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(bucket, "_CONTENDED_AFTER", 0.02)


def test_a_store_that_answers_only_the_first_put_of_a_key_holds_up_nobody(server):
    first = {}

    def only_the_first(request):
        is_shared = not any(own in request.key for own in ("/trial", "/sites/", "/snapshots/"))
        if (
            request.kind == "PUT"
            and is_shared
            and first.setdefault(request.key, request) != request
        ):
            return SILENT

    def train(at):
        job = Job(URL, "abc"[at], [Level(2)], at, quorum=3, sites={"store_options": server.options})
        found = job.train(2)
        job.optimizer.close()
        return found

    server.answer = only_the_first
    with ThreadPoolExecutor(3) as threads:
        ends = list(threads.map(train, range(3), timeout=15))
    for end in ends:
        close(end, values(one_job([Level(2)], [1, 1, 1], 2).mean_model()))


def test_a_claim_that_gets_no_answer_finds_the_winner(server):
    (store := Address(URL, server.options).open(5)).claim("plan.json", "first")
    server.answer = lambda request: SILENT if request.kind == "PUT" else None
    assert store.claim("plan.json", "second") == "first"


def test_a_slow_store_that_ignores_conditions_is_still_refused(server):
    def slow_and_careless(request):
        if request.kind == "PUT":
            server.ended.wait(0.2)
            del request.headers["If-None-Match"]

    server.answer = slow_and_careless
    with pytest.raises(SyncError, match="does not honour conditional puts"):
        history.require_conditional_puts(Address(URL, server.options).open(5), "token")


def test_a_damaged_table_is_written_again_and_a_sound_one_is_not(tmp_path):
    store, entries = (
        Address(str(tmp_path), {}).open(5),
        [Entry("change", "w", (0,), (2,), "float32", 0, 8, 0)],
    )

    def write():
        stream = Stream("data/0/a", 8, 512, 512, (tables := Tables(store)).name(entries))
        tables.write(stream)
        return stream

    stream = write()
    write()
    (copy,) = tmp_path.glob("tables/*/*.json")
    copy.write_text("{")
    with pytest.raises(Damaged, match="fails its checksum"):
        Tables(store).read(stream)
    write()
    assert Tables(store).read(stream) == entries
