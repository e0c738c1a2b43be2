"""What travels a piece at a time stays in small pieces, whatever the shapes of the tensors."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from hsgd import Level
from hsgd.rules.outer import OuterStep
from hsgd.sites import regions, tensor_io
from tests.helpers import flat, nesterov
from tests.sites.site_jobs import at_once, join

SHAPES = st.lists(st.integers(1, 6), min_size=1, max_size=4)
LEVELS = [Level(1, compress="int2", outer_optimizer=nesterov(0.5, 0.5))]


def numbered(shape):
    return np.arange(math.prod(shape)).reshape(shape)


@given(SHAPES, st.integers(0, 6), st.integers(0, 6), st.integers(1, 50))
def test_rows_are_cut_into_regions_that_hold_each_value_once(shape, low, high, most):
    rows, whole = range(low, min(high, shape[0])), numbered(shape)
    parts = [whole[each].ravel().tolist() for each in regions.cut(shape, rows, most)]
    assert [value for part in parts for value in part] == whole[low:high].ravel().tolist()
    assert all(0 < len(part) <= most for part in parts)


@given(SHAPES | st.just([]), st.integers(-20, 200), st.integers(1, 100), st.integers(1, 25))
def test_a_range_is_covered_with_little_to_spare(shape, start, size, spare):
    whole = numbered(shape)
    covering = regions.covering(shape, start, start + size, spare)
    found = [value for each in covering for value in whole[each].ravel().tolist()]
    assert len(set(found)) == len(found)
    assert {*range(start, start + size)} & {*range(whole.size)} <= {*found}
    assert all(start - spare < value < start + size + spare - 1 for value in found)


class Site:
    def __init__(self, store, name, shape, **options):
        self.model = nn.ParameterList([torch.zeros(shape, dtype=torch.float64)])
        self.optimizer = join(store, name, LEVELS, self.model, **options)
        self.shared = self.optimizer.run.context.elastic.shared

    def train(self, steps):
        for _ in range(steps):
            self.model[0].grad = torch.ones_like(self.model[0])
            self.optimizer.step()
        return flat(self.model.parameters())


@pytest.mark.parametrize("shape", [(1, 256, 256), (2, 2**15), (4, 1, 128, 128)])
def test_a_tensor_of_long_rows_costs_a_round_no_more_than_a_square_one(tmp_path, shape):
    sent = []
    for own in (256, 256), shape:
        site = Site(tmp_path / str(own), "a", own, quorum=1)
        site.train(3)
        sent.append(sum(each.stat().st_size for each in (tmp_path / str(own)).glob("**/*change*")))
        assert max(item.values.nbytes for item in site.shared.items(most=2**13)) <= 2**13
        site.optimizer.close()
    assert 0 < sent[1] < 1.2 * sent[0]


def test_long_rows_do_not_drift_apart(tmp_path, monkeypatch):
    step, shape = OuterStep.update, (1, 2, 300)

    def biased(self, start, gradient):
        step(self, start, gradient + 1e-9 * (self is odd))

    sites = [Site(tmp_path, name, shape) for name in "ab"]
    odd = sites[1].optimizer.run.state.chains()[0].outer
    monkeypatch.setattr(OuterStep, "update", biased)
    first, second = at_once(*(lambda each=each: each.train(30) for each in sites))
    assert 0 < (first - second).abs().max() < 5e-9  # Left alone, the bias would add up to 3e-8.
    for each in sites:
        each.optimizer.close()


def test_a_snapshot_whose_rows_are_cut_is_loaded_whole(tmp_path):
    writer, reader = (Site(tmp_path / name, name, (2, 3, 300), quorum=1) for name in "ab")
    writer.model[0].grad = torch.arange(1800.0).view(2, 3, 300).double()
    writer.optimizer.step()
    store, items = writer.optimizer.run.context.elastic.site.store, [*writer.shared.items(most=800)]
    assert {item.box.shape for item in items} == {(1, 1, 100)}
    reader.shared.load(store, tensor_io.upload(store, "copy", items))
    ours, theirs = (flat(item.values for item in e.shared.items()) for e in (reader, writer))
    assert torch.equal(ours, theirs) and ours.any()
    for each in writer, reader:
        each.optimizer.close()
