"""One process's part in `hsgd train`."""

from __future__ import annotations

import contextlib
import json
import math
import threading
from argparse import Namespace
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from tqdm import tqdm

from hsgd import HSGD, Monitor, Pauses, RunEnded, StopSignal, TransportOptions, dchag
from hsgd.cli import devices
from hsgd.cli.final_model import export
from hsgd.cli.inputs import open_cube
from hsgd.cli.levels import levels_from
from hsgd.cli.progress import Progress
from hsgd.cli.ranks import from_all
from hsgd.cli.settings import LOG_NAME, resolve_run, sites_from
from hsgd.cli.summary import traffic_by_level, traffic_lines
from hsgd.cli.tasks import TASKS
from hsgd.data.feeding import Batch, prefetched
from hsgd.dchag.layout import local
from hsgd.integrations.common import holding_the_mean, note_loss
from hsgd.telemetry.publisher import publisher_of

_EVALUATIONS = 5


def train(flags: Namespace) -> bool:
    return Training(flags).run()


def warm_up_then_cosine(step: int, steps: int) -> float:
    return min((step + 1) / (0.05 * steps), (1 + math.cos(math.pi * step / steps)) / 2)


class Training:
    """A worker is ``--model-parallel`` consecutive ranks, each with its part of the channels."""

    def __init__(self, flags: Namespace) -> None:
        self.flags = flags
        self.device = devices.take(flags.device)
        shape = flags.workers, flags.model_parallel
        mesh = init_device_mesh(flags.device, shape, mesh_dim_names=("worker", "channel"))
        worker = mesh.get_local_rank("worker")
        channel_mesh = mesh["channel"] if flags.model_parallel > 1 else None

        run = resolve_run(flags)
        torch.manual_seed(flags.seed)
        self.task = TASKS[flags.task](open_cube(flags), flags, worker, channel_mesh, run)
        self.model = self.task.model.to(self.device)
        if channel_mesh is not None:
            dchag.tensor_parallel(self.model, channel_mesh)
        torch.manual_seed(
            flags.seed + 1 + worker + sum(self.task.site)
        )  # masks: alike on a worker's ranks only
        self.optimizer = HSGD(
            torch.optim.AdamW(dchag.parameter_groups(self.model), flags.lr, fused=True),
            "auto" if flags.auto else levels_from(flags),
            model=self.model,
            weight=self.task.samples,
            process_group=mesh.get_group("worker"),
            timeout=timedelta(seconds=flags.timeout),
            seed=flags.seed,
            transport=TransportOptions(algorithm=flags.algorithm),
            on_nonfinite=flags.on_nonfinite,
            outer_storage=flags.outer_storage,
            sites=sites_from(flags),
        )
        self.optimizer.run.expect_steps(flags.steps)
        # By the optimizer's count, which jumps when a site catches up.
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer, lambda _: warm_up_then_cosine(self.optimizer.steps, flags.steps)
        )
        flags.out = from_all(flags.out)[0]
        self.progress = Progress(flags, self.task, self.optimizer, self.scheduler, self.device)
        self.progress.begin()
        self._first_step, self._steps_taken = self.optimizer.steps, 0
        self._reported_at = self._first_step - len(self.progress.losses)
        self._leads = dist.get_rank() == 0
        self.monitor = self._attach_monitor()

    def run(self) -> bool:
        """Returns whether the run was finished, rather than saved and stopped by SIGTERM."""
        flags, optimizer, progress = self.flags, self.optimizer, self.progress
        tqdm.set_lock(threading.RLock())  # its default, a semaphore, would leak when we are killed
        quiet = None if self._leads else True  # None: unless there is a terminal
        place = {"initial": optimizer.steps, "total": flags.steps, "disable": quiet}
        with (
            StopSignal(optimizer) as stop,
            tqdm(unit="step", mininterval=0.5, **place) as bar,
            contextlib.closing(progress.batches()) as batches,
            contextlib.suppress(RunEnded),  # The model is then the run's final one.
        ):
            if flags.hours or flags.pause_file:
                Pauses(optimizer, flags.hours, signal=flags.pause_file)
            for batch in self.monitor.batches(batches):
                before = optimizer.steps
                self._step(batch, bar)
                bar.update(min(optimizer.steps, flags.steps) - bar.n)
                if stop.agreed():
                    self.monitor.flush()
                    progress.save().wait()
                    optimizer.close()
                    return False
                if progress.save_is_due(since=before):
                    self.monitor.flush()
                    progress.save()
        if flags.store or not optimizer.run.at_common_point:
            optimizer.finish()
        unsaved = progress.save_result()
        self._summarise(self._evaluate(), self._draw())
        weights = None if optimizer.worker else dchag.full_state_dict(self.model)
        optimizer.close()
        if self._leads and weights is not None:
            model = export(flags, self.task, weights)
            print(f"To use the model: hsgd predict {model} DATA --out FILE.nc", flush=True)
        if unsaved is not None:
            raise unsaved
        return True

    def _step(self, batch: Batch, bar: tqdm) -> None:
        flags, optimizer, losses = self.flags, self.optimizer, self.progress.losses
        optimizer.zero_grad()
        with self._precision():
            loss = self.task.loss(batch)
        loss.backward()
        note_loss(optimizer, loss)
        rounds = self._rounds_landed()
        optimizer.step()
        self.scheduler.step()
        self._steps_taken += 1
        losses.append(loss.detach())
        # Reporting communicates too, so it waits for the steps at which workers meet anyway.
        period, step = flags.global_period, optimizer.steps
        before = self._reported_at = min(self._reported_at, step)  # The run may have been rewound.
        landed = self._rounds_landed() != rounds and (not flags.auto or step - before >= period)
        if landed or step >= flags.steps:
            bar.set_postfix(loss=self._report_training(losses), refresh=False)
            losses.clear()
            self._reported_at = step
        gap = period * math.ceil(flags.steps / _EVALUATIONS / period)
        if landed and step // gap > before // gap and step < flags.steps:
            with holding_the_mean(optimizer):
                self._evaluate()

    def _rounds_landed(self) -> tuple[object, int]:
        """Changes as a global round lands. A slow site's clock skips, and may miss any multiple."""
        hierarchy, phase = self.optimizer.hierarchy, self.optimizer.run.phase
        period = hierarchy.everyone.interval if self.flags.auto else self.flags.global_period
        return hierarchy.levels, max(phase - hierarchy.levels[-1].overlap_steps, 0) // period

    def _precision(self) -> contextlib.AbstractContextManager[Any]:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.flags.bf16)

    def _report_training(self, losses: list[torch.Tensor]) -> float:
        samples = self.task.samples
        mean = _ratios({"loss": (samples * float(torch.stack(losses).mean()), samples)})["loss"]
        self._write("training", step=self.optimizer.steps, loss=mean)
        return mean

    @torch.no_grad()
    def _evaluate(self) -> dict[str, float]:
        """Call it while all hold the mean: each worker scores its share of the held-out data."""
        self.model.eval()
        sums: dict[str, Any] = {}
        for batch in prefetched(self.task.test_batches(), self.device, self.flags.timeout):
            with self._precision():
                for name, pair in self.task.scores(batch).items():
                    sums[name] = sums.get(name, 0) + np.array(pair)
        self.model.train()
        scores = _ratios(sums)
        self._has_test_data = any(each["model"][1] for each in from_all(sums) if each)
        self._write("evaluation", step=self.optimizer.steps, value=scores["model"], scores=scores)
        if publisher := publisher_of(self.optimizer.run):
            publisher.logged.log({f"held-out {self.task.metric}": scores["model"]})
        return scores

    @torch.no_grad()
    def _draw(self) -> Path | None:
        if self.optimizer.worker:
            return None
        self.model.eval()
        batch = tuple(each.to(self.device) for each in next(self.task.test_batches()))
        return self.task.draw(batch, self.flags.out if self._leads else None)

    def _summarise(self, scores: dict[str, float], task_picture: Path | None) -> None:
        traffic, flags = self.optimizer.traffic(), self.flags
        measuring = sum(level.measuring_bytes_sent for level in traffic)
        gradient = sum(local(each).nbytes for each in self.model.parameters()) / flags.workers
        own = np.array([*(level.bytes_sent for level in traffic), measuring, gradient])
        *sent, measuring, gradient = np.sum(from_all(own), axis=0)
        if not self._leads:
            self.monitor.close()
            return
        from hsgd.telemetry.plot import plot_run  # matplotlib is slow to load, and only we need it

        steps = self._steps_taken
        is_site = self.optimizer.run.site_name is not None
        levels = traffic_by_level(self.optimizer.hierarchy, steps, gradient, sent, store=is_site)
        value = scores["model"]
        self._write(
            "summary", value=value, scores=scores, levels=levels, measuring_bytes=int(measuring)
        )
        self.monitor.close()
        plot_run(flags.out / LOG_NAME, flags.out / "run.png")
        lines = [f"\nHeld-out {self.task.metric}: {value:.4f}"]
        if not math.isfinite(value):
            diverged = "the model's outputs are not finite: try a lower --lr"
            missing = "every held-out value is missing: check the data and --fill-value"
            lines.append(f"  That is because {diverged if self._has_test_data else missing}")
        lines += [f"  {name}: {score:.4f}" for name, score in scores.items() if name != "model"]
        if self.monitor.sample is not None:
            last = self.monitor.sample.divergence
            upward = "not measured" if math.isnan(last.upward) else f"{last.upward:.3g}"
            split = f"upward {upward}, downward {last.downward:.3g}"
            lines.append(f"Gradient divergence at step {last.step}: {split}")
        for step, chosen, _ in (
            self.optimizer.autopilot.decisions if self.optimizer.autopilot else ()
        ):
            lines.append(f"From step {step}: {chosen}")
        written = filter(None, [flags.out / LOG_NAME, flags.out / "run.png", task_picture])
        lines += ["", *traffic_lines(levels, measuring), "", *(f"Wrote {path}" for path in written)]
        print(*lines, f"For where the time went: hsgd report {flags.out}", sep="\n", flush=True)

    def _attach_monitor(self) -> Monitor:
        flags, parameters = self.flags, sum(each.numel() for each in self.model.parameters())
        monitor = Monitor(
            self.optimizer,
            flags.out,
            divergence_every=flags.global_period,
            watts=flags.watts,
            carbon_intensity=flags.carbon_intensity,
        )
        if not self._leads:
            return monitor
        groups = [list(group.workers) for group in self.optimizer.hierarchy.groups[0]]
        ranks = f" of {flags.model_parallel} ranks" if flags.model_parallel > 1 else ""
        periods = f"I = {flags.local_period}, G = {flags.global_period}"
        print(
            f"{flags.task}: {parameters:,} parameters, {flags.workers} workers{ranks} in groups "
            f"{groups}, {'automatic periods' if flags.auto else periods}",
            flush=True,
        )
        if self._first_step:
            print(f"Carrying on from step {self._first_step}", flush=True)
        given = json.loads(json.dumps(vars(flags), default=str))
        about = {"groups": groups, "parameters": parameters, "metric": self.task.metric}
        monitor.journal.about |= {"flags": given, **about}
        return monitor

    def _write(self, event: str, **fields: Any) -> None:
        if self._leads:
            self.monitor.flush()
            self.monitor.journal.write(event, **fields)


def _ratios(sums: dict[str, Any]) -> dict[str, float]:
    """From each rank's (sum, weight) by name, the weighted means. A rank may have no entry."""
    ranks = from_all(sums)
    totals = {name: np.sum([r[name] for r in ranks if name in r], axis=0) for name in ranks[0]}
    return {
        name: float(total / weight) if weight else math.nan
        for name, (total, weight) in totals.items()
    }
