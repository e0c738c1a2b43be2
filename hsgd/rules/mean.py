"""The weighted mean. It returns equal values unchanged, and does not outgrow its operands."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from hsgd.schedule.numbers import sum_dtype


@dataclass(frozen=True)
class WeightedMean:
    """Computes a mean as one contributor's values plus everyone's weighted deviation from them.

    It implements ``Mean`` of ``comm/base.py``, which describes the methods.
    """

    #: If this is false, values may be infinite on purpose, as in an attention mask.
    finite: bool = True

    def deviation(self, values: Tensor, reference: Tensor, share: float | Tensor) -> Tensor:
        share = share.to(values.device) if isinstance(share, Tensor) else share
        return (values - self._baseline(reference)).mul_(share)

    def total(self, reference: Tensor, deviations: Tensor) -> Tensor:
        return deviations.add_(self._baseline(reference))

    def of(self, values: Iterable[Tensor], shares: Sequence[float]) -> Tensor:
        """Take the whole mean here, a contributor at a time. It rounds alike on any machine."""
        pairs = zip(values, shares, strict=True)
        reference, share = next(pairs)
        deviations = self.deviation(reference, reference, share)
        for other, share in pairs:
            deviations += self.deviation(other, reference, share)
        return self.total(reference, deviations)

    def blend(
        self, left: Tensor, right: Tensor, share: float, out: Tensor, alike: bool = False
    ) -> Tensor:
        """Write the mean of two tensors to ``out``, which may be ``left``. ``right`` has ``share``.

        ``lerp`` is the fastest, but only plain sums and products round ``alike`` on any machine.
        """
        if self.finite and not alike:
            left = left if left.dtype == out.dtype else out.copy_(left)
            return torch.lerp(left, right.to(out.dtype), share, out=out)
        if share >= 0.5:
            left, right, share = right, left, 1 - share
        if self.finite and left is not out and left.dtype == right.dtype == out.dtype:
            return torch.sub(right, left, out=out).mul_(share).add_(left)  # This needs no room.
        deviations = self.deviation(right, left, share)
        if not self.finite:
            deviations += self.deviation(left, left, 1 - share)
        return out.copy_(self.total(left, deviations))

    def _baseline(self, reference: Tensor) -> Tensor:
        """Return the reference to measure from. Unless ``finite``, its infinities become 0."""
        wide = reference.to(sum_dtype(reference.dtype))
        return wide if self.finite else wide.nan_to_num(0.0, 0.0, 0.0)


MEAN, MEAN_WITH_INFINITIES = WeightedMean(), WeightedMean(finite=False)
