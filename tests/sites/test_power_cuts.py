"""A power cut has left objects empty, and the run goes on from its last sound round."""

import functools

import pytest
import torch

import hsgd
from hsgd import Level, SyncError
from tests.commands import wait_until
from tests.sites.site_jobs import Job, all_train, at_once, close, network, values

LEVELS, KEY = [Level(1)], "1f" * 32


def site(store, name, key=None, snapshot_after=1e9, **options):
    sites = {"key": key, "snapshot_after": snapshot_after}
    return Job(store, name, LEVELS, quorum=1, sites=sites, **options)


def trained(store, rounds, **options):
    """The model before each round, and after the last."""
    job = site(store, "a", **options)
    models = [values(job.model), *(job.train(1) for _ in range(rounds))]
    job.optimizer.close()
    return models


def empty(store, *patterns):
    for pattern in patterns:
        (path,) = store.glob(pattern)
        path.write_bytes(b"")


def flat(state):
    return torch.cat([each.double().flatten() for each in map(state.get, network().state_dict())])


@pytest.mark.parametrize(
    ("patterns", "sound", "key"),
    [
        (["rounds/*19/record*"], 19, None),
        (["data/*19/*change*"], 19, KEY),
        (["data/*02/*change*", "rounds/*18/record*", "sites/*"], 2, None),
        (["rounds/*00/record*", "data/*05/*change*"], 0, KEY),
    ],
)
@pytest.mark.sampled(4)
def test_readers_and_sites_take_the_last_sound_round(tmp_path, caplog, patterns, sound, key):
    models = trained(tmp_path, 20, key=key)
    empty(tmp_path, *patterns)
    with pytest.warns(UserWarning, match=f"is empty.* round {sound}'s model"):
        close(flat(hsgd.Run(tmp_path, key=key).model()), models[sound])
    assert hsgd.Run(tmp_path, key=key).status().round in (sound, 20)

    again = site(tmp_path, "a", key)
    close(values(again.model), models[sound])
    assert again.optimizer.steps == sound and f"goes on from round {sound}" in caplog.text
    close(values((late := site(tmp_path, "b", key)).model), models[sound])
    late.optimizer.close()
    end = again.train(3)
    again.optimizer.close()
    close(flat((run := hsgd.Run(tmp_path, key=key)).model()), end)
    assert [(order.verb, order.to) for order in run.history()] == [("rewind", sound)]


def test_sites_that_restart_together_rewind_once(tmp_path):
    models = trained(tmp_path, 4)
    empty(tmp_path, "rounds/*03/record*")
    running = at_once(*(functools.partial(site, tmp_path, name) for name in "abc"))
    for job in running:
        close(values(job.model), models[3])
    ends = all_train(running, 2)
    for job in running:
        job.optimizer.close()
    assert torch.equal(ends[0], ends[2]) and len(hsgd.Run(tmp_path).history()) == 1


@pytest.mark.slow
def test_an_empty_snapshot_is_passed_over_on_the_way(tmp_path):
    (job := site(tmp_path, "a", snapshot_after=0.1)).train(1)
    wait_until(lambda: any(tmp_path.glob("snapshots/0*.json")))
    job.optimizer.close()
    models = trained(tmp_path, 3)
    empty(tmp_path, "data/*/*state*", "rounds/*03/record*")
    close(values((job := site(tmp_path, "a")).model), models[2])
    job.optimizer.close()


def test_a_run_that_has_a_live_site_is_not_rewound(tmp_path):
    (live := site(tmp_path, "a", grace=0.4)).train(3)
    empty(tmp_path, "data/*02/*change*")
    with pytest.raises(SyncError, match="no snapshot leads to the present"):
        site(tmp_path, "b")
    live.optimizer.close()
    assert not hsgd.Run(tmp_path).history()


def test_an_empty_table_of_leases_costs_no_sample(tmp_path):
    def drawn(count):
        job, found = site(tmp_path, "a"), []
        for batch in hsgd.SharedBatches(job.optimizer, range(40), batch_size=4):
            job.train(1)
            if len(found := [*found, *batch]) == count:
                break
        job.optimizer.close()
        return found

    first = drawn(12)
    max(tmp_path.glob("leases/*/*")).write_bytes(b"")
    assert sorted(first + drawn(None)) == list(range(40))
