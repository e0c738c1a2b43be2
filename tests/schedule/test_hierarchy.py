import dataclasses

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hsgd import Hierarchy, Level
from tests.strategies import levels_of, trees


def members(hierarchy, level):
    return [list(group.workers) for group in hierarchy.groups[level]]


def test_groups_by_size_list_and_host():
    assert members(Hierarchy([Level(1, group_size=3), Level(2)], 5), 0) == [[0, 1, 2], [3, 4]]
    scattered = Hierarchy([Level([1, 2], groups=[[4, 0, 3], [1, 2]]), Level(2)], 5)
    assert [(g.workers, g.period) for g in scattered.groups[0]] == [((0, 3, 4), 1), ((1, 2), 2)]
    by_host = Hierarchy([Level(1, groups="host"), Level(2)], 3, hosts=["b", "a", "b"])
    assert members(by_host, 0) == [[0, 2], [1]]


def test_levels_are_frozen_values():
    groups = [[0], [1]]
    level = Level([1, 2], groups=groups)
    groups[0].append(7)
    assert {level} == {Level((1, 2), groups=((0,), (1,)))}
    with pytest.raises(dataclasses.FrozenInstanceError):
        level.period = 3


@pytest.mark.parametrize(
    ("build", "error", "shown"),
    [
        (lambda: [Level(0)], ValueError, "got 0"),
        (lambda: [Level(2.5)], TypeError, "2.5"),
        (lambda: [Level(True)], TypeError, "True"),
        (lambda: [Level("5")], TypeError, "'5'"),
        (list, ValueError, "at least one"),
        (lambda: Level(2), TypeError, "list of Level"),
        (lambda: [(2, 2)], TypeError, "list of Level"),
        (lambda: [Level(2, group_size=2)], ValueError, "last level"),
        (lambda: [Level(3, group_size=2), Level(8)], ValueError, "period 3 .* period 8"),
        (lambda: [Level([1, 2, 2], group_size=2), Level(2)], ValueError, "3 periods .* 2 groups"),
        (
            lambda: [Level(1, groups=[[0, 1], [1, 2]]), Level(2)],
            ValueError,
            r"once: \[1\]; .*\[3\]",
        ),
        (lambda: [Level(1, groups=[[0, 1], [2, 3, 9]]), Level(2)], ValueError, r"range: \[9\]"),
        (lambda: [Level(1, groups=[[0, 1, 2, 3], []]), Level(2)], ValueError, "empty"),
        (lambda: [Level(1, groups=[0, 1]), Level(2)], TypeError, "list of lists"),
        (lambda: [Level(1, groups="rack"), Level(2)], ValueError, "rack"),
        (lambda: [Level(1, groups="host"), Level(2)], ValueError, "no hosts"),
        (lambda: [Level(1, groups="host", group_size=2)], ValueError, "not both"),
        (lambda: [Level(1, group_size=2), Level(1, group_size=3), Level(1)], ValueError, "nest"),
    ],
)
def test_bad_levels_show_the_offending_values(build, error, shown):
    with pytest.raises(error, match=shown):
        Hierarchy(build(), 4)


@given(trees(max_workers=12), st.integers(1, 24))
def test_due_groups_are_the_outermost_whose_period_divides_the_step(tree, step):
    workers = len(tree[-1][0][0])
    hierarchy = Hierarchy(levels_of(tree), workers)
    for worker in range(workers):
        due = [sorted(m) for level in tree for m, p in level if worker in m and step % p == 0]
        assert [list(g.workers) for g in hierarchy.due(step, worker)] == due[-1:]
        assert [list(g.workers) for g in hierarchy.due(step) if worker in g.workers] == due[-1:]
