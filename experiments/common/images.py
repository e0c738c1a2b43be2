"""Labelled images, and the smallest model that learns them."""

from __future__ import annotations

import functools
from pathlib import Path

from torch import nn

from hsgd.data import labelled


@functools.cache
def load(data: str) -> labelled.LabelledImages:
    return labelled.digits() if data == "digits" else labelled.from_folder(Path(data))


def perceptron(inputs: int) -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 10))
