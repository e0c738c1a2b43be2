"""The test bed, for tests that need a slow link."""

import contextlib

import pytest

from experiments.common.testbed import Sites, TestBedUnavailable


@contextlib.contextmanager
def sites_or_skip(count, megabits=500, round_trip=0.0):
    try:
        sites = Sites(count, megabits, round_trip=round_trip)
    except TestBedUnavailable as error:
        pytest.skip(str(error))
    with contextlib.closing(sites):
        yield sites
