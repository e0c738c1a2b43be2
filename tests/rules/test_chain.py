"""A new outer transform is written once, and then works on every back end and through restarts."""

import contextlib
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import hsgd
from hsgd import Level
from hsgd.rules import chain
from hsgd.rules.transforms import Needs, Transform
from tests.engine.option_runs import through_a_file
from tests.helpers import flat, subgroup, wrap

#: The first is more than one chunk.
SIZES, STEPS, PERIOD = (70_000, 130), 8, 2


class Smooth(Transform):
    def init(self):
        return {"average": 0.25}

    def update(self, values, state, inputs):
        return state["average"].lerp_(values, 0.5)


class Centre(Transform):
    needs = Needs.TENSOR

    def update(self, values, state, inputs):
        return values - values.mean() + 0.1 * inputs.anchor


@contextlib.contextmanager
def switched_on():
    """As a level's new option would."""

    def transforms(level, flat_spectrum):
        return [Smooth(), Centre()] if level.average_state_every is None else []

    with mock.patch.object(chain, "outer_transforms", transforms):
        yield


def move(worker, step):
    return np.random.default_rng([worker, step]).normal(size=sum(SIZES))


def by_numpy(rate, eager):
    """Both workers' models after the last step. An eager round has not landed by then."""
    anchor, average = np.zeros(sum(SIZES)), np.full(sum(SIZES), 0.25)
    models = np.zeros((2, sum(SIZES)))

    def stepped(gradient):
        smooth = (average + gradient) / 2
        pieces = np.split(smooth, SIZES[:1])
        return anchor - rate * (
            np.concatenate([e - e.mean() for e in pieces]) + 0.1 * anchor
        ), smooth

    for step in range(1, STEPS + 1):
        models += [move(0, step), move(1, step)]
        if not step % PERIOD:
            guesses = np.stack([stepped(anchor - model)[0] for model in models])
            anchor, average = stepped(anchor - models.mean(0))
            models = guesses if eager and step == STEPS else np.stack([anchor, anchor])
    return models, anchor


def new_model():
    return nn.ParameterList(torch.zeros(size, dtype=torch.float64) for size in SIZES)


def trained(everyone, level, store):
    """Through a restart. With a store, each worker is a site."""
    alone = [subgroup(0), subgroup(1)]
    if (worker := dist.get_rank()) > 1:
        return None
    pair = everyone
    options = {"sites": hsgd.Sites(store, f"s{worker}", quorum=2)} if store else {}

    def build():
        model = new_model()
        group = alone[worker] if store else pair
        return model, wrap(group, [*model], [level], model=model, **options)

    with switched_on():
        model, optimizer = build()
        for step in range(1, STEPS + 1):
            for parameter, own in zip(model, np.split(move(worker, step), SIZES[:1]), strict=True):
                parameter.grad = -torch.from_numpy(own)
            optimizer.step()
            if step == 5:
                saved = through_a_file([model.state_dict(), optimizer.state_dict()])
                optimizer.close()
                model, optimizer = build()
                model.load_state_dict(saved[0])
                optimizer.load_state_dict(saved[1])
        optimizer.state_dict()  # This waits for a round in flight.
        optimizer.close()
    return flat(model).numpy()


def in_a_pair(_, level, store):
    return trained(subgroup(0, 1), level, store)


def half(parameters):
    return torch.optim.SGD(parameters, lr=0.5)


@pytest.mark.parametrize("through", ["ranks", "a store"])
@pytest.mark.parametrize(
    "level",
    [
        Level(PERIOD, participation=1.0, aggregate="median"),
        Level(PERIOD, outer_optimizer=half),
        Level(PERIOD, outer_optimizer=half, overlap_steps=1, eager=True),
    ],
    ids=["alone", "before an optimizer", "eager"],
)
def test_a_new_transform_follows_numpy(ranks, tmp_path, level, through):
    store = tmp_path if through == "a store" else None
    models, anchor = by_numpy(0.5 if level.outer_optimizer else 1, level.eager)
    got = ranks(ranks.size, in_a_pair, level, store)[:2]
    np.testing.assert_allclose(got, models, atol=1e-12)
    if store:
        with switched_on():
            np.testing.assert_allclose(flat(hsgd.load_mean(store).values()), anchor, atol=1e-12)
