import numpy as np
import pytest

from hsgd.data import splits

LABELS = np.random.default_rng(0).permutation(np.repeat(np.arange(10), 60))
GROUPS = [list(range(0, 20, 2)), list(range(1, 20, 2))]
SPLITS = {
    "few workers": lambda seed: splits.by_label(LABELS, 3, seed=seed),
    "three classes": lambda seed: splits.by_label(LABELS, 7, 3, seed=seed),
    "dirichlet": lambda seed: splits.dirichlet(LABELS, 50, 0.01, seed=seed),
    "group-iid": lambda seed: splits.group_iid(LABELS, GROUPS, seed=seed),
    "group-non-iid": lambda seed: splits.group_non_iid(LABELS, GROUPS, seed=seed),
}


def classes(*shares):
    return set(LABELS[np.concatenate(shares)].tolist())


@pytest.mark.parametrize("name", SPLITS)
def test_every_sample_is_dealt_once_by_the_seed(name):
    first, again, other = ([s.tolist() for s in SPLITS[name](seed)] for seed in (0, 0, 1))
    assert first == again != other
    assert all(first) and sorted(index for share in first for index in share) == list(range(600))


def test_workers_hold_the_stated_number_of_classes():
    assert [len(classes(share)) for share in SPLITS["three classes"](0)] == [3] * 7


def test_the_two_groupings_deal_the_same_shares():
    alike, apart = SPLITS["group-iid"](0), SPLITS["group-non-iid"](0)
    assert sorted(map(list, alike)) == sorted(map(list, apart))
    assert [classes(*(alike[j] for j in group)) for group in GROUPS] == [set(range(10))] * 2
    assert [classes(*(apart[j] for j in g)) for g in GROUPS] == [set(range(5)), set(range(5, 10))]


def test_a_smaller_alpha_skews_more():
    def dominance(alpha):
        shares = splits.dirichlet(LABELS, 10, alpha)
        return np.mean([np.bincount(LABELS[share]).max() / len(share) for share in shares])

    assert dominance(0.05) > 0.5 > 0.2 > dominance(100)


@pytest.mark.parametrize(
    ("call", "shown"),
    [
        (lambda: splits.by_label(LABELS, 601), "600 samples"),
        (lambda: splits.by_label(LABELS, 5, 11), "10 classes"),
        (lambda: splits.by_label([0, 1, 1, 1], 4), "too few"),
        (lambda: splits.dirichlet(LABELS, 5, 0), "alpha"),
        (lambda: splits.group_iid(LABELS, [[0, 1], [1]]), "once"),
    ],
)
def test_impossible_splits_are_explained(call, shown):
    with pytest.raises(ValueError, match=shown):
        call()
