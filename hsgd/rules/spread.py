"""The variance of all workers' data: the mean of their variances, plus that of their means.

It applies to each buffer ``running_var`` that has a ``running_mean`` beside it, as in BatchNorm.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from hsgd.replica.payload import Payload
from hsgd.schedule.numbers import sum_dtype


def means_of_variances(names: Collection[str]) -> dict[str, str]:
    """Find the variances among these names, and name the mean of each."""
    found = {name: name[:-3] + "mean" for name in names if name.endswith("running_var")}
    return {variance: mean for variance, mean in found.items() if mean in names}


class Spread:
    """Construct it before ``tensors`` are averaged, and average its ``payload`` along with them.

    Each tensor has a leading axis of workers. Rows that are not averaged stay as they are.
    """

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        named = means_of_variances(tensors).items()
        pairs = [(tensors[variance], tensors[mean]) for variance, mean in named]
        pairs = [(v, m) for v, m in pairs if v.shape == m.shape and v.is_floating_point()]
        self._variances = [variance for variance, _ in pairs]
        means = (mean.to(sum_dtype(mean.dtype)) for _, mean in pairs)
        self.payload = Payload([torch.stack([mean, mean * mean], 1) for mean in means])

    def add_to_variances(self) -> None:
        """Call it once the means have been taken."""
        for variance, moments in zip(self._variances, self.payload.mean, strict=True):
            mean, square = moments.unbind(1)
            variance += (square - mean * mean).clamp_(min=0).nan_to_num_(0.0, 0.0)
