from hypothesis import strategies as st

from hsgd import Level


@st.composite
def trees(draw, min_workers=2, max_workers=6):
    """Uneven, scattered, nested groups with their own periods, in the reference's form."""
    workers = draw(st.integers(min_workers, max_workers))
    tree = [[(list(draw(st.permutations(range(workers)))), draw(st.sampled_from([1, 2, 4, 6])))]]
    for _ in range(draw(st.integers(0, 2))):
        level = []
        for members, period in tree[0]:
            cuts = [at for at in range(1, len(members)) if draw(st.booleans())]
            divisors = [each for each in range(1, period + 1) if period % each == 0]
            for start, stop in zip([0, *cuts], [*cuts, len(members)], strict=True):
                level.append((members[start:stop], draw(st.sampled_from(divisors))))
        tree.insert(0, level)
    return tree


@st.composite
def weighted_trees(draw, **limits):
    tree = draw(trees(**limits))
    return tree, [draw(st.sampled_from([1.0, 0.25, 3.0, 10.0])) for _ in tree[-1][0][0]]


def levels_of(tree):
    return [Level([p for _, p in level], groups=[m for m, _ in level]) for level in tree]


shapes = st.lists(st.lists(st.integers(0, 5), max_size=3).map(tuple), min_size=1, max_size=4)
