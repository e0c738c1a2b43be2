"""Drift correction across sites: one job's result, and no lasting bias when sites come and go."""

import contextlib
import copy
import functools

import pytest
import torch
from torch.testing import assert_close

import hsgd
from hsgd import Level, SyncError, TopK
from hsgd.comm.store import frames
from hsgd.comm.store.bucket import ObjectBucket
from hsgd.planning.across import as_store
from hsgd.sites import uplink
from hsgd.sites.slices import Slices
from tests.helpers import nesterov
from tests.sites.bowls import beside, records, until
from tests.sites.quadratics import Quadratic, descend, error_of
from tests.sites.site_jobs import at_once, close, join, network, one_job, train, values

pytestmark = pytest.mark.usefixtures("equal_turns")
corrected = functools.partial(Level, correct_drift=True)
RULES = {
    "exact": corrected(4),
    "overlapped": corrected(4, overlap_steps=2),
    "int8": corrected(4, compress="int8"),
}
#: The steps in which these runs come within 1e-7 of the optimum. A stale term leaves over 1e-3.
STEPS, NEAR = 160, 1e-6


def started(store, names, level, **options):
    sites = [Quadratic(store, name, level, **options) for name in names]
    descend(sites, 12)
    return sites


def test_plain_averaging_misses_the_optimum(tmp_path):
    descend(sites := started(tmp_path, "ab", Level(4)), 80)
    assert error_of(sites) > 0.01


@pytest.mark.sampled(12)
@pytest.mark.parametrize("how", ["slices", "combiner", "key", "drafts"])
@pytest.mark.parametrize(
    "level",
    [
        corrected(2, outer_optimizer="flat"),
        corrected(2, compress=TopK(0.3), adaptive_rate=True),
        corrected(2, compress="int4", outer_optimizer=nesterov()),
    ],
    ids=["flat", "top-k", "int4"],
)
def test_the_result_is_one_jobs(tmp_path, monkeypatch, combining, level, how):
    monkeypatch.setattr(frames, "MOST_FILE_BYTES", 2**14 if how == "drafts" else 2**18)
    monkeypatch.setattr(uplink, "TOO_QUICK_TO_TIME", 60)
    monkeypatch.setattr(
        "hsgd.comm.store.drafts._LEAST_SLICE_BYTES", 1 if how == "drafts" else 2**40
    )
    if how == "key":
        monkeypatch.setenv("HSGD_KEY", "5a" * 32)
    # Rational weights would make ties, which a codec may round either way.
    wide, weights = functools.partial(network, width=4001), [1, 5**0.5, 14**0.5]
    models = [wide(seed) for seed in range(3)]
    sites = [join(tmp_path, f"s{e}", [level], models[e], 3, weight=weights[e]) for e in range(3)]
    if how == "combiner":
        combining(tmp_path)

    def run(at):
        train(models[at], sites[at], at, 9)
        sites[at].finish()
        sites[at].close()
        return values(models[at])

    first, *others = at_once(*(functools.partial(run, at) for at in range(3)))
    close(first, values(one_job([level], weights, 9, wide).mean_model()))
    assert all(torch.equal(first, each) for each in others)
    assert_close(hsgd.load_mean(tmp_path), dict(models[0].state_dict()), rtol=0, atol=0)
    assert how != "drafts" or any(record["is_drafted"] for record in records(tmp_path))


@pytest.mark.sampled(9)
@pytest.mark.parametrize("ending", ["dies", "pauses", "leaves"])
@pytest.mark.parametrize("rule", RULES)
def test_the_others_reach_their_own_optimum_once_a_site_has_gone(tmp_path, rule, ending):
    *staying, going = started(tmp_path, "abcd", RULES[rule])
    if ending == "pauses":
        away = going.optimizer.run.away()
        away.__enter__()
    else:
        going.die() if ending == "dies" else going.optimizer.close()
    descend(staying, STEPS)
    assert error_of(staying) < NEAR
    if ending == "pauses":
        away.__exit__(None, None, None)
        descend([*staying, going], STEPS)
        assert error_of([*staying, going]) < NEAR


@pytest.mark.slow
def test_a_site_that_is_left_alone_reaches_its_own_optimum(tmp_path):
    alone, going = started(tmp_path, "ab", RULES["exact"])
    going.optimizer.close()
    descend([alone], 240)
    assert error_of([alone]) < NEAR


@pytest.mark.slow
@pytest.mark.parametrize("rule", RULES)
def test_a_site_that_joins_moves_the_optimum(tmp_path, rule):
    sites = started(tmp_path, "bcd", RULES[rule])
    sites.append(Quadratic(tmp_path, "a", RULES[rule]))
    descend(sites, STEPS)
    assert error_of(sites) < NEAR


@pytest.mark.sampled(6)
@pytest.mark.parametrize("change", ["no checkpoint", "weight", "old checkpoint"])
@pytest.mark.parametrize("rule", ["exact", "int8"])
def test_a_restart_between_two_rounds_leaves_no_bias(tmp_path, rule, change):
    sites = started(tmp_path, "abc", RULES[rule], grace=30)
    saved = copy.deepcopy([sites[2].model.state_dict(), sites[2].optimizer.state_dict()])
    descend(sites, 8 * (change == "old checkpoint"))
    sites[2].optimizer.close()
    sites[2] = Quadratic(tmp_path, "c", RULES[rule], grace=30, heavier=change == "weight")
    if change != "no checkpoint":
        sites[2].model.load_state_dict(saved[0])
        sites[2].optimizer.load_state_dict(saved[1])
    descend(sites, STEPS)
    assert error_of(sites) < NEAR


@pytest.mark.slow
@pytest.mark.parametrize("rule", RULES)
def test_missed_rounds_leave_no_bias(tmp_path, rule):
    sites = started(tmp_path, "abc", RULES[rule])
    descend(sites[:2], 12)
    sites[2].descend(sites[0].steps)
    descend(sites, STEPS)
    assert error_of(sites) < NEAR


@pytest.mark.slow
def test_periods_may_differ(tmp_path):
    sites = [
        Quadratic(tmp_path, e, corrected(n), grace=30) for e, n in zip("ab", (2, 5), strict=True)
    ]
    descend(sites, 200)
    assert error_of(sites) < NEAR


@pytest.mark.slow
def test_a_rewind_leaves_no_bias(tmp_path):
    sites, run = started(tmp_path, "abc", RULES["int8"]), hsgd.Run(tmp_path)
    kept = run.keep()
    descend(sites, 8)
    rewinding = beside(run.rewind, kept)
    until(lambda: list(tmp_path.glob("orders/*.json")))
    descend(sites, STEPS)
    rewinding.result(60)
    assert records(tmp_path)[-1]["control"]["rewound_at"] > kept and error_of(sites) < NEAR


@pytest.mark.slow
@pytest.mark.parametrize("dies", [False, True])
def test_a_combiner_that_comes_and_goes_leaves_no_bias(tmp_path, combining, dies):
    """What coding the mean has held back is lost each time that the slices move."""
    sites = started(tmp_path, "abc", corrected(4, compress="int4"))
    store, _ = combining(tmp_path)
    descend(sites, 8)
    assert records(tmp_path)[-1]["slices"][0][0] == "hsgd-combiner"
    if dies:
        store.bucket, store.closed = None, True
    descend(sites, 2 * STEPS)
    assert error_of(sites) < NEAR


@pytest.mark.slow
def test_a_holder_that_dies_with_its_slice_leaves_no_bias(tmp_path, monkeypatch):
    sites = started(tmp_path, "abc", corrected(4, compress="int4"), size=2**14)
    make, store = Slices.make, sites[2].optimizer.run.context.elastic.site.store

    def make_or_die(slices, number, fetcher, *given, **named):
        if fetcher.store is store:
            store.closed = True
            raise SyncError("it has died")
        return make(slices, number, fetcher, *given, **named)

    monkeypatch.setattr(Slices, "make", make_or_die)
    dead = beside(sites[2].descend, 100)
    descend(sites[:2], 2 * STEPS)
    assert isinstance(dead.exception(60), SyncError) and error_of(sites[:2]) < NEAR


@pytest.mark.slow
@pytest.mark.parametrize("has_combiner", [True, False])
def test_a_damaged_gradient_leaves_no_bias(tmp_path, monkeypatch, combining, caplog, has_combiner):
    sites, put = started(tmp_path, "abc", RULES["exact"], size=2**11), ObjectBucket.put

    def spoiled(self, key, data):
        is_spoilt = key.startswith("data/000000003/b.") and "change" in key
        put(self, key, data[:-200] + bytes(8) + data[-192:] if is_spoilt else data)

    monkeypatch.setattr(ObjectBucket, "put", spoiled)
    if has_combiner:
        combining(tmp_path)
    descend(sites, STEPS)
    assert "a slice of round 3 left out site b" in caplog.text and error_of(sites) < NEAR


@pytest.mark.parametrize("names", ["ab", "abc"], ids=["swapped", "sliced"])
def test_readers_and_new_sites_fetch_no_gradients(tmp_path, monkeypatch, names):
    monkeypatch.setattr("hsgd.sites.exchange.write_share", lambda *_: None)
    monkeypatch.setattr(frames, "MOST_FILE_BYTES", 2**15)
    sites = started(tmp_path, names, RULES["exact"], size=2**12)
    # A part is two files, and the second holds the gradient. So do the mean's last files.
    parts = [*tmp_path.glob("data/*/*.change.0.1.safetensors")]
    assert len(parts) == 3 * len(names)
    for folder in tmp_path.glob("data/*"):
        means = sorted(folder.glob("mean.*"))
        for file in means[len(means) // 2 :]:
            file.unlink()
    for file in parts:
        file.unlink()
    assert torch.equal(hsgd.Run(tmp_path).model()["weight"], sites[0].x)
    assert torch.equal(Quadratic(tmp_path, "e", RULES["exact"], size=2**12).x, sites[0].x)


def test_a_plan_counts_the_second_copy_of_a_sites_term(tmp_path):
    levels, model = [Level(4, correct_drift=True)], torch.nn.Linear(256, 256, bias=False)
    with contextlib.closing(join(tmp_path, "a", levels, model, quorum=1)) as optimizer:
        (fragment,) = optimizer.run.state.groups[optimizer.hierarchy.everyone].fragments
        kept = fragment.site_term.values.nbytes
    one_job, workload = (
        hsgd.Network.regular([2], [1e6]),
        hsgd.Workload(step_seconds=1, parameters=256**2),
    )
    plain, sites = (
        hsgd.plan(network, workload, levels=levels).memory_bytes
        for network in (one_job, as_store(one_job, has_combiner=False))
    )
    assert sites - plain == kept > 0
