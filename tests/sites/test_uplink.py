"""How a site shares its link among a part's files and a snapshot."""

import pytest

from hsgd.sites import uplink


class Link:
    """A clock, and a store that only lets time pass, during which parts go up every ten seconds."""

    def __init__(self):
        self.clock, self.time, self.uplink, self.due = self, 0.0, None, 0.0
        self.round_trip = 0.02

    def now(self):
        return self.time

    def pause(self, *_):
        self.time += 0.01
        if self.time >= self.due:
            self.due += 10
            with self.uplink.sending_part(4e6):
                self.time += 4


@pytest.mark.parametrize(("round_trip", "files"), [(0.02, 32), (0.1, 10), (0.6, 1)])
def test_a_part_is_cut_into_fewer_files_where_each_costs_a_long_round_trip(round_trip, files):
    link = Link()
    link.uplink, link.round_trip = uplink.Uplink(link), round_trip
    link.pause()
    assert link.uplink.files_for(4_001_000) == files


def test_a_snapshot_goes_up_only_between_parts():
    link = Link()
    link.uplink = uplink.Uplink(link)
    while link.time < 11:
        link.pause()
    sent = 0
    while link.time < 100:
        sent += (size := link.uplink.room())
        link.time += size / 1e6
        assert link.time < link.due
    assert sent > 0.9 * 6e6 * 9
