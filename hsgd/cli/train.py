"""One process's part in `hsgd train`."""

from __future__ import annotations

import math
import os
import threading
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import asdict
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from tqdm import tqdm

from hsgd import HSGD, DivergenceTracker, Level, TransportOptions
from hsgd.cli.classify import Classification
from hsgd.cli.summary import traffic_by_level, traffic_lines
from hsgd.data.scenes import indian_pines, synthetic
from hsgd.telemetry.log import RunLog

LOG_NAME = "log.jsonl"
_EVALUATIONS = 5


def train(flags: Namespace) -> None:
    Training(flags).run()


class Training:
    def __init__(self, flags: Namespace) -> None:
        self.flags = flags
        self.device = torch.device("cpu")
        if flags.device == "cuda":
            self.device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
            torch.cuda.set_device(self.device)
        torch.manual_seed(flags.seed)
        scene = indian_pines() if flags.data == "indian-pines" else synthetic()
        self.task = Classification(scene, flags, dist.get_rank())
        self.model = self.task.model.to(self.device)
        self.optimizer = HSGD(
            torch.optim.AdamW(self.model.parameters(), flags.lr),
            _levels(flags),
            model=self.model,
            weight=self.task.samples,
            timeout=timedelta(seconds=flags.timeout),
            seed=flags.seed,
            transport=TransportOptions(algorithm=flags.algorithm),
        )
        self.tracker = DivergenceTracker(self.optimizer, automatic=True, sketch=True)
        self.log = self._open_log() if dist.get_rank() == 0 else None

    def run(self) -> None:
        flags, optimizer = self.flags, self.optimizer
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, self._warm_up_then_cosine)
        period = flags.global_period
        evaluate_every = period * math.ceil(flags.steps / _EVALUATIONS / period)
        losses = []
        tqdm.set_lock(threading.RLock())  # its default, a semaphore, would leak when we are killed
        with tqdm(total=flags.steps, unit="step", disable=self.log is None, mininterval=0.5) as bar:
            for step, batch in zip(
                range(1, flags.steps + 1), self.task.training_batches(), strict=False
            ):
                optimizer.zero_grad()
                loss = self.task.loss(*(tensor.to(self.device) for tensor in batch))
                loss.backward()
                optimizer.step()
                scheduler.step()
                losses.append(loss.detach())
                bar.update()
                # Reporting communicates too, so it waits for the steps that do so anyway.
                if step % period == 0 or step == flags.steps:
                    bar.set_postfix(loss=self._report_training(losses), refresh=False)
                    losses.clear()
                if step % evaluate_every == 0 and step < flags.steps:
                    self._evaluate()
        if flags.steps % period:
            optimizer.finish()
        self._summarise(self._evaluate())

    def _warm_up_then_cosine(self, step: int) -> float:
        steps = self.flags.steps
        return min((step + 1) / (0.05 * steps), (1 + math.cos(math.pi * step / steps)) / 2)

    def _report_training(self, losses: list[torch.Tensor]) -> float:
        samples = self.task.samples
        total, weight = _sum_over_workers([samples * float(torch.stack(losses).mean()), samples])
        for each in self.tracker.history:
            if each.step >= self.optimizer.steps - len(losses):
                self._write(
                    "divergence", upward=each.upward, downward=each.downward, **asdict(each)
                )
        self._write("training", step=self.optimizer.steps, loss=total / weight)
        return total / weight

    def _evaluate(self) -> float:
        """Call it after a global round: each worker scores its share of the held-out data."""
        self.model.eval()
        sums = np.zeros(2)
        with torch.no_grad():
            for batch in self.task.test_batches():
                sums += self.task.score(*(tensor.to(self.device) for tensor in batch))
        self.model.train()
        total, count = _sum_over_workers(sums.tolist())
        self._write("evaluation", step=self.optimizer.steps, value=total / count)
        return total / count

    def _summarise(self, value: float) -> None:
        traffic = self.optimizer.traffic()
        own = [level.bytes_sent for level in traffic]
        *sent, measuring = _sum_over_workers([*own, sum(t.measuring_bytes_sent for t in traffic)])
        if self.log is None:
            return
        from hsgd.telemetry.plot import plot_run  # matplotlib is slow to load, and only we need it

        gradient_bytes = sum(parameter.nbytes for parameter in self.model.parameters())
        levels = traffic_by_level(self.optimizer.hierarchy, self.flags.steps, gradient_bytes, sent)
        self.log.write("summary", value=value, levels=levels, measuring_bytes=int(measuring))
        self.log.close()
        log, picture = self.flags.out / LOG_NAME, self.flags.out / "run.png"
        plot_run(log, picture)
        lines = [f"\nHeld-out {self.task.metric}: {value:.4f}"]
        for last in self.tracker.history[-1:]:
            lines.append(
                f"Gradient divergence at step {last.step}: "
                f"upward {last.upward:.3g}, downward {last.downward:.3g}"
            )
        lines += ["", *traffic_lines(levels, measuring), "", f"Log: {log}", f"Plot: {picture}"]
        print("\n".join(lines), flush=True)

    def _open_log(self) -> RunLog:
        flags, parameters = self.flags, sum(p.numel() for p in self.model.parameters())
        groups = [list(group.workers) for group in self.optimizer.hierarchy.groups[0]]
        print(
            f"{flags.data}: {parameters:,} parameters, {flags.workers} workers in groups {groups}, "
            f"I = {flags.local_period}, G = {flags.global_period}",
            flush=True,
        )
        given = {
            k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in vars(flags).items()
        }
        about = {"groups": groups, "parameters": parameters, "metric": self.task.metric}
        return RunLog(flags.out / LOG_NAME, flags=given, **about)

    def _write(self, event: str, **fields: Any) -> None:
        if self.log is not None:
            self.log.write(event, **fields)


def _levels(flags: Namespace) -> list[Level]:
    groups = flags.groups
    if groups != "host":
        groups = [part.tolist() for part in np.array_split(np.arange(flags.workers), groups)]
    return [Level(flags.local_period, groups=groups), Level(flags.global_period)]


def _sum_over_workers(values: Sequence[float]) -> list[float]:
    total = torch.tensor(values, dtype=torch.float64)
    dist.all_reduce(total)
    return total.tolist()
