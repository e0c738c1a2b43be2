"""What happens between the sites of runs whose rules have one structure."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import fields
from itertools import accumulate
from types import SimpleNamespace

import torch
from torch import Tensor

from experiments.search import codes
from experiments.search.trials import Rule
from experiments.search.workers import Matrix, Workers, column
from hsgd.replica.chunks import cut_evenly


class Rounds:
    """``rule`` gives the structure, and ``own`` has each of its floats as a column of the runs."""

    def __init__(self, rules: Sequence[Rule], workers: Workers, runs: slice) -> None:
        self.rule, self.runs, self.workers = rules[0], runs, workers
        self.values, self.setting = workers.values[runs], workers.setting
        floats = [f.name for f in fields(Rule) if isinstance(f.default, float)]
        self.own = SimpleNamespace(
            **{n: column([getattr(e, n) for e in rules], self.values.device) for n in floats}
        )

    def share(self, gradients: Tensor, step: int) -> None:
        """Change the gradients in place, before the inner step."""

    def after(self, step: int) -> None:
        """Change the values in place, after the inner step."""


class Synchronous(Rounds):
    """DDP or, given a rank, PowerSGD (Vogels et al., 2019) as torch's hook runs it."""

    def __init__(self, rules: Sequence[Rule], workers: Workers, runs: slice) -> None:
        super().__init__(rules, workers, runs)
        self._error, rank = torch.zeros_like(self.values[:, :1]), self.rule.rank
        self._factors = [
            (place, shape, torch.randn(shape[1], rank).to(self._error).repeat(len(rules), 1, 1, 1))
            for place, shape in workers.matrices
            if 0 < rank * sum(shape) < shape[0] * shape[1]
        ]

    def share(self, gradients: Tensor, step: int) -> None:
        mean = gradients.mean(1, keepdim=True)
        for place, shape, right in self._factors if step > 2 else ():
            matrix = (mean[..., place] + self._error[..., place]).unflatten(-1, shape)
            left = _orthonormal(matrix @ right)
            mean[..., place] = (left @ right.copy_(matrix.mT @ left).mT).flatten(-2)
            self._error[..., place] = matrix.flatten(-2) - mean[..., place]
        gradients.copy_(mean)


def _orthonormal(columns: Tensor) -> Tensor:
    """Gram and Schmidt's method, which takes all runs at once."""
    for at in range(columns.shape[-1]):
        unit, rest = columns[..., at : at + 1], columns[..., at + 1 :]
        unit /= unit.norm(dim=-2, keepdim=True).clamp(min=1e-20)
        rest -= unit * (unit * rest).sum(-2, keepdim=True)
    return columns


class OuterSteps(Rounds):
    """Local steps, and an outer step on each fragment in turn. It spans DiLoCo's kin and ours."""

    def __init__(self, rules: Sequence[Rule], workers: Workers, runs: slice) -> None:
        super().__init__(rules, workers, runs)
        self.sites = self.values.unflatten(1, (self.setting.sites, -1))
        self.anchor = self.values[:, :1].clone()
        self.momentum = torch.zeros_like(self.anchor)
        self._residuals: dict[tuple[str, int], Tensor | float] = defaultdict(float)
        self._matrices = workers.matrices if self.rule.all_matrices else workers.hidden
        self._rates = self.own.outer_rate * self.own.other_rate * torch.ones_like(self.anchor)
        for place, _ in self._matrices:
            self._rates[..., place] = self.own.outer_rate
        # What each local step adds, and the sum of that since a fragment's last round.
        self._pays_out = any(rule.paid_out for rule in rules)
        self._payment, self._paid = torch.zeros_like(self.anchor), torch.zeros_like(self.anchor)
        self._landings: dict[int, tuple[slice, Tensor, Tensor]] = {}
        self._turns = self._schedule()

    def after(self, step: int) -> None:
        if self._pays_out:
            self.values += self._payment
            self._paid += self._payment
        if self.setting.per_site > 1 and (step in self._turns or not step % self.rule.inner_period):
            self.sites.copy_(self.sites.mean(2, keepdim=True))
        if step in self._turns:
            place, overlap = self._turns[step]
            self._landings[min(step + overlap, self.setting.steps)] = (
                place,
                *self._open(place, step),
            )
        if step in self._landings:
            self._land(*self._landings.pop(step))

    def _schedule(self) -> dict[int, tuple[slice, int]]:
        """By step, the fragment whose turn it is, and its overlap."""
        rule, steps, edges = self.rule, self.setting.steps, [0, *accumulate(self.workers.sizes)]
        runs = cut_evenly(self.workers.sizes, rule.fragments)
        turns: dict[int, tuple[slice, int]] = {}
        step = 0
        while True:
            is_short = not rule.short_at_first <= step < steps - rule.short_at_last
            divisor, run = 4 if is_short else 1, runs[len(turns) % rule.fragments]
            step += max(rule.period // rule.fragments // divisor, 1)
            overlap = rule.overlap // divisor
            if step + overlap > steps:
                return turns
            turns[step] = slice(edges[run.start], edges[run.stop]), overlap

    def _open(self, place: slice, step: int) -> tuple[Tensor, Tensor]:
        """Take the outer step. Return where each site goes on from, and where it should be."""
        own = self.own
        rates = self._rates[..., place] * (1 + own.rising * (step / self.setting.steps - 0.5))
        anchor, momentum = self.anchor[..., place], self.momentum[..., place]
        changes = self.sites[:, :, 0, place] - anchor - self._paid[..., place]
        self._paid[..., place] = 0
        guess = anchor + own.stay * changes
        if self.rule.overlap:
            ahead = (1 + own.momentum) * self._flat("guess", changes, place)
            guess += rates * (own.own_step * ahead + own.momentum_step * own.momentum**2 * momentum)
        self.sites[..., place] = guess.unsqueeze(2)
        change = self.combined(changes, place)
        rates *= 1 + own.caution * (change * momentum).sign()
        momentum.mul_(own.momentum).add_(change)
        anchor += rates * self._flat("step", change + own.momentum * momentum, place)
        return guess, anchor.clone()

    def _land(self, place: slice, guess: Tensor, result: Tensor) -> None:
        own, sites = self.own, self.sites[..., place]
        sites += (result - guess).unsqueeze(2)
        payment = own.outer_rate * self.momentum[..., place] * own.paid_out
        self._payment[..., place] = payment / self.rule.period

    def combined(self, changes: Tensor, place: slice) -> Tensor:
        parts = self._coded("up", self._flat("part", changes, place), place)
        mean = parts.mean(1, keepdim=True)
        lengths, typical = mean.square(), parts.square().mean(1, keepdim=True)
        sizes = self._sizes_in(place)
        sums = [
            torch.cat([e.sum(-1, True) for e in v.split(sizes, -1)], -1) for v in (typical, lengths)
        ]
        gains = (sums[0] / sums[1]).nan_to_num(1.0).clamp(1, parts.shape[1]) ** self.own.adaptive
        mean *= torch.cat(
            [g.expand(-1, 1, n) for g, n in zip(gains.split(1, -1), sizes, strict=True)], -1
        )
        for own, shape in self._matrices_in(place) if self.rule.whitens else ():
            matrices = (each[..., own].unflatten(-1, shape) for each in (mean, parts))
            mean[..., own] = codes.whitened(*matrices).flatten(-2)
        coded = self._coded("down", self._flat("mean", mean, place), place)
        return self._flat("result", coded, place)

    def _sizes_in(self, place: slice) -> list[int]:
        pairs = zip(self.workers.sizes, accumulate(self.workers.sizes), strict=True)
        return [size for size, stop in pairs if place.start < stop <= place.stop]

    def _coded(self, way: str, values: Tensor, place: slice) -> Tensor:
        name = getattr(self.rule, way)
        if not name.endswith("+"):
            return codes.CODES[name](values)
        owed = values + self._residuals[way, place.start]
        sent = codes.CODES[name[:-1]](owed)
        self._residuals[way, place.start] = owed - sent
        return sent

    def _flat(self, stage: str, values: Tensor, place: slice) -> Tensor:
        if stage not in self.rule.flatten:
            return values
        values = values.clone()
        for own, shape in self._matrices_in(place):
            flat = codes.flattened(values[..., own].unflatten(-1, shape), self.own.keep_norm)
            values[..., own] = flat.flatten(-2)
        return values

    def _matrices_in(self, place: slice) -> list[Matrix]:
        """Those of a fragment, placed from its start."""
        return [
            (slice(where.start - place.start, where.stop - place.start), shape)
            for where, shape in self._matrices
            if place.start <= where.start < place.stop
        ]


class SparseLoCo(OuterSteps):
    """Sarfi et al., arXiv 2508.15706. A site's decaying error stands in for outer momentum."""

    _error: Tensor | float = 0.0

    def combined(self, changes: Tensor, place: slice) -> Tensor:
        owed = self.own.error_decay * self._error + changes
        sent = codes.largest(owed, self.rule.top)
        self._error = owed - sent
        return sent.mean(1, keepdim=True)


class Lacco(OuterSteps):
    """After arXiv 2611.17991. Periods start in turn from the anchor and from a look-ahead, and
    each one's change travels during the next.
    """

    def __init__(self, rules: Sequence[Rule], workers: Workers, runs: slice) -> None:
        super().__init__(rules, workers, runs)
        self._start = self.anchor.clone()
        self._changes = [torch.zeros_like(self.anchor)] * 2

    def after(self, step: int) -> None:
        if step % self.rule.period or step == self.setting.steps:
            return
        own, whole = self.own, slice(0, self.anchor.shape[-1])
        older, arrived = self._changes
        self._changes = [arrived, self.combined(self.values - self._start, whole)]
        looks_ahead = step // self.rule.period % 2
        change = arrived if looks_ahead else (older + arrived) / 2
        momentum = own.momentum * self.momentum + change
        self._start = self.anchor + own.outer_rate * (change + own.momentum * momentum)
        if not looks_ahead:
            self.anchor, self.momentum = self._start, momentum
        self.values.copy_(self._start)


KINDS = {"outer step": OuterSteps, "SparseLoCo": SparseLoCo, "LACCO": Lacco}
