"""The mean is drafted while the parts are still going up."""

from collections import Counter

import pytest
from torch.testing import assert_close

import hsgd
from hsgd import Level, SyncError
from hsgd.comm.store import slicing
from hsgd.comm.store.bucket import ObjectBucket
from hsgd.comm.store.documents import Slice
from hsgd.sites import uplink
from tests.sites.bowls import Site, beside, in_step, records, until


def drafting(store, monkeypatch, combining, count=3):
    """Start sites whose links look slow, and take them to where the means are drafted."""
    monkeypatch.setattr(uplink, "TOO_QUICK_TO_TIME", 0)
    monkeypatch.setattr(uplink, "_ROUND_TRIPS_IN_A_FILE", 0)
    # A folder's speed varies widely, which would move the slices.
    monkeypatch.setattr(slicing, "assign", lambda parts, _: [Slice(e.site, 1) for e in parts])
    levels = [Level(1, compress="int8")]
    sites = [Site(store, name, levels, quorum=3, grace=2, size=2**20) for name in "abcd"[:count]]
    combining(store)
    in_step(sites, 2)
    return sites


@pytest.mark.parametrize("combiner", [False, True])
@pytest.mark.sampled(2)
def test_the_mean_comes_down_while_the_parts_are_still_going_up(
    tmp_path, monkeypatch, combining, combiner
):
    """No site can send its last file until all have fetched some of the mean."""
    sites = drafting(tmp_path, monkeypatch, combining if combiner else lambda _: None)
    put, ranges, fetched, puts = ObjectBucket.put, ObjectBucket.ranges, set(), Counter()

    def held_back(self, key, data):
        if key.startswith("data/000000003/") and ".change." in key:
            puts[self] += 1
            until(lambda: puts[self] < 32 or len(fetched) == 3)
        put(self, key, data)

    def noted(self, key, spans):
        found = ranges(self, key, spans)
        if key.startswith("data/000000003/draft."):
            fetched.add(self)
        return found

    monkeypatch.setattr(ObjectBucket, "put", held_back)
    monkeypatch.setattr(ObjectBucket, "ranges", noted)
    in_step(sites, 1)
    assert in_step(sites, 1, 1, 4, 7) == pytest.approx([7 * 2**20] * 3, rel=1e-3)
    assert set(puts.values()) == {32}
    assert [record["is_drafted"] for record in records(tmp_path)[-2:]] == [True, True]
    assert_close(hsgd.load_mean(tmp_path)["weight"], sites[0].x.detach(), rtol=0, atol=0)


def test_a_draft_with_a_part_that_never_arrives_is_not_used(tmp_path, monkeypatch, combining):
    sites, put = drafting(tmp_path, monkeypatch, combining, 4), ObjectBucket.put
    store = sites[3].optimizer.run.context.elastic.site.store

    def dying_near_the_end(self, key, data):
        if "/d." in key and key.endswith(".change.0.15.safetensors"):
            until((tmp_path / "data/000000002/draft.1.0.safetensors").exists)
            store.closed = True
            raise SyncError("it has died")
        put(self, key, data)

    monkeypatch.setattr(ObjectBucket, "put", dying_near_the_end)
    dead = beside(sites[3].push, 1, 5)
    in_step(sites[:3], 1)
    assert isinstance(dead.exception(60), SyncError) and not records(tmp_path)[-1]["is_drafted"]
    assert all((site.x - 3).abs().max() < 1e-3 for site in sites[:3])
