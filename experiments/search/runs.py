"""Running trials side by side, and keeping their results."""

from __future__ import annotations

import json
import math
import sys
import time
from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path

import torch

from experiments.common.losses import without_denormals
from experiments.search.rounds import KINDS, Rounds, Synchronous
from experiments.search.trials import Trial
from experiments.search.workers import Workers
from hsgd.cli.train import warm_up_then_cosine

#: Shares of a run after which the loss is taken. A target near the final loss is met late.
_EVALUATED = 0.25, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0


def evaluated_at(steps: int) -> list[int]:
    return sorted({max(round(share * steps), 1) for share in _EVALUATED})


@without_denormals()
def curves_of(
    trials: Sequence[Trial], device: str = "cpu", compiled: bool = False
) -> dict[Trial, list[float]]:
    """The validation losses of trials that share a setting. The last is that of the final mean."""
    trials = sorted(trials, key=lambda trial: repr(trial.rule.structure))
    workers, setting = Workers(trials, torch.device(device), compiled), trials[0].setting
    all_rounds: list[Rounds] = []
    start = 0
    for _, alike in groupby(trials, lambda trial: trial.rule.structure):
        rules = [trial.rule for trial in alike]
        kind = Synchronous if setting.synchronous else KINDS[rules[0].kind]
        all_rounds.append(kind(rules, workers, slice(start, start := start + len(rules))))
    losses, evaluated = [], evaluated_at(setting.steps)
    for step in range(1, setting.steps + 1):
        gradients = workers.gradients()
        with torch.no_grad():
            for rounds in all_rounds:
                rounds.share(gradients[rounds.runs], step)
            workers.step(gradients, step, warm_up_then_cosine(step - 1, setting.steps))
            for rounds in all_rounds:
                rounds.after(step)
        if step in evaluated:
            losses.append(workers.losses(of_mean=step == setting.steps))
    curves = (
        [e if math.isfinite(e) else math.inf for e in run] for run in zip(*losses, strict=True)
    )
    return dict(zip(trials, curves, strict=True))


class Results:
    """Each trial's curve, as a line of one file, so that a search carries on."""

    def __init__(self, path: Path, device: str = "cpu", compiled: bool = False) -> None:
        self._path, self._device, self._compiled = path, device, compiled
        path.parent.mkdir(parents=True, exist_ok=True)
        lines = path.read_text().splitlines() if path.exists() else []
        self.curves: dict[str, list[float]] = dict(map(json.loads, lines))

    def run(self, trials: Iterable[Trial], at_once: int | None = None) -> None:
        """Run those of the trials that have no result yet."""
        # A CPU gains nothing from more than a few, and an interruption loses less.
        at_once = at_once or (4 if self._device == "cpu" else 64)
        missing = [trial for trial in dict.fromkeys(trials) if trial.key not in self.curves]
        for setting in dict.fromkeys(trial.setting for trial in missing):
            alike = [trial for trial in missing if trial.setting == setting]
            for first in range(0, len(alike), at_once):
                started = time.monotonic()
                found = curves_of(alike[first : first + at_once], self._device, self._compiled)
                self.curves |= {trial.key: curve for trial, curve in found.items()}
                with self._path.open("a") as file:
                    file.write("".join(json.dumps([t.key, c]) + "\n" for t, c in found.items()))
                seconds = time.monotonic() - started
                print(f"{len(found)} runs in {seconds:.0f} s: {setting}", file=sys.stderr)

    def final(self, trial: Trial) -> float:
        return self.curves[trial.key][-1]
