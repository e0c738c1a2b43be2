"""A data set's name depends on its content, and on nothing else."""

import random

import numpy as np
import pytest
import torch

from hsgd.integrations.fingerprint import fingerprint


class Augmented:
    def __init__(self, first, noise):
        self.first, self.noise = first, noise

    def __len__(self):
        return 100

    def __getitem__(self, index):
        return torch.full((3,), float(index)) + self.noise(), self.first + index


@pytest.mark.parametrize(
    "noise",
    [
        random.random,
        np.random.rand,
        lambda: torch.rand(3),
        lambda: np.random.default_rng().random(),
    ],
)
def test_random_augmentation_does_not_change_it(noise):
    assert fingerprint(Augmented(0, noise)) == fingerprint(Augmented(0, noise))
    assert fingerprint(Augmented(0, noise)) != fingerprint(Augmented(1, noise))


@pytest.mark.parametrize(
    "sample",
    [
        lambda value: torch.tensor(value, dtype=torch.bfloat16),
        lambda value: {"input_ids": [1, value], "text": "same"},
        lambda value: (np.full((2, 2), value).T, 0),
        lambda value: Augmented(value, None),
        str,
    ],
)
def test_another_last_sample_or_length_changes_it(sample):
    names = [
        fingerprint([sample(1)] * n + [sample(last)]) for n, last in [(50, 1), (50, 2), (51, 1)]
    ]
    assert len(set(names)) == 3 and names[0] == fingerprint([sample(1) for _ in range(51)])


def test_it_leaves_the_random_generators_as_they_were():
    def draws(between):
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(3)
        between(Augmented(0, lambda: torch.rand(3) + random.random() + np.random.rand()))
        return random.random(), np.random.rand(), torch.rand(1).item()

    assert draws(fingerprint) == draws(len)
