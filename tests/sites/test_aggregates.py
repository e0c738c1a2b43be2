"""Across sites, an aggregate holds for buffers and at the end, and old stores replay unchanged."""

import functools
import json
import shutil
from datetime import timedelta
from unittest import mock

import numpy as np
import pytest

import hsgd
from hsgd import Level
from tests.bad_child import BAD, ENDS, Dial, reading, turn_to, within_one
from tests.helpers import warnings_said, wrap
from tests.released import two_sites_with_a_median as released
from tests.sites.site_jobs import at_once


@pytest.fixture(autouse=True)
def no_part_is_left_out(monkeypatch):
    """Otherwise the bad site would be found out of line, and never reach the aggregate."""
    monkeypatch.setattr("hsgd.comm.store.soundness._Case.excess", lambda case: None)


def run(store, level, values, finish=True, weights=(1, 1, 1)):
    """Each site takes one step to its value. Return what they all end with."""

    def site(at):
        grace = timedelta(seconds=30)
        sites = hsgd.Sites(store, f"s{at}", quorum=len(values), grace=grace, snapshot_after=99)
        model = Dial()
        optimizer = wrap(
            None, [model.weight], [level], model=model, sites=sites, weight=weights[at]
        )
        turn_to(model, optimizer, values[at])
        if finish:
            optimizer.finish()
        optimizer.close()
        return reading(model)

    (end,) = set(at_once(*(functools.partial(site, at) for at in range(len(values)))))
    return end


@pytest.mark.parametrize("period", [1, 4], ids=["in a round", "at the end"])
def test_the_median_holds_for_weights_and_buffers(tmp_path, period):
    end = run(tmp_path, Level(period, aggregate="median"), ENDS, finish=period > 1)
    assert end == reading(hsgd.load_mean(tmp_path)) == (33, 33, 33, False)


def test_a_reader_gets_the_end_of_a_users_function_without_its_code(tmp_path):
    end = run(tmp_path, Level(4, aggregate=within_one, compress="sign"), [BAD, 0.25])
    with warnings_said() as said:
        assert reading(hsgd.load_mean(tmp_path)) == end
    assert end[0] == 0.625 and said == []


@pytest.mark.slow
@pytest.mark.parametrize("period", [1, 4], ids=["in a round", "at the end"])
def test_sites_with_no_samples_left_still_outvote_a_bad_one(tmp_path, period):
    with mock.patch("hsgd.sites.format.shares_of", lambda parts: [1.0, 0.0, 0.0]):
        end = run(tmp_path, Level(period, aggregate="median"), ENDS, finish=period > 1)
    assert end == (33, 33, 33, False)


@pytest.mark.slow
def test_two_sites_take_the_aggregate_of_buffers_only_if_both_know_to(tmp_path):
    end = run(tmp_path, Level(1, aggregate="median"), [8.0, 16.0], finish=False, weights=[1, 3])
    assert end[:2] == reading(hsgd.load_mean(tmp_path))[:2] == (12, 12)
    (path,) = tmp_path.glob("rounds/*/record.json")
    record = json.loads(path.read_text())
    del record["parts"][1]["aggregates"]
    path.write_text(json.dumps(record))
    assert reading(hsgd.load_mean(tmp_path))[:2] == (12, 14)


@pytest.mark.parametrize("state", ["mid_run", "finished"])
def test_a_released_store_of_two_unequal_sites_replays_as_it_did(tmp_path, state):
    shutil.unpack_archive(released.ARCHIVE, tmp_path)
    got = released.values_of(hsgd.load_mean(tmp_path / state))
    # That release ordered the terms of a weighted mean otherwise, which may move the last bit.
    np.testing.assert_allclose(got, np.load(tmp_path / f"{state}.npy"), rtol=3e-16)
