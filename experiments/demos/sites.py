"""Three jobs train one language model through a folder. One joins late, and one is killed."""

from __future__ import annotations

import functools
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from pathlib import Path

import torch

import hsgd
from experiments.common import plots, tasks
from experiments.common.fleet import Fleet, fleet_in
from experiments.common.reporting import parser_for
from hsgd.cli.main import main as command
from hsgd.cli.train import warm_up_then_cosine

NAMES, PERIOD = ("oslo", "lima", "pune"), 20


def site(store: str, steps: int, name: str, log: Callable[..., None]) -> None:
    torch.set_num_threads(1)
    work = tasks.language(seed=NAMES.index(name), dim=48, batch=8)
    optimizer = hsgd.HSGD(
        torch.optim.AdamW(work.model.parameters()),
        [hsgd.Level(PERIOD, compress="int4", outer_optimizer="flat", overlap_steps=5)],
        model=work.model,
        sites=hsgd.Sites(store, name, quorum=2, grace=timedelta(seconds=2)),
    )
    while optimizer.steps < steps:
        optimizer.param_groups[0]["lr"] = 0.01 * warm_up_then_cosine(optimizer.steps, steps)
        optimizer.zero_grad()
        (loss := work.model(next(work.batches))).backward()
        optimizer.step()
        log("step", step=optimizer.steps, loss=loss.item())
    optimizer.finish()
    log("finished", loss=work.validation_loss(work.model))
    optimizer.close()


def plot(fleet: Fleet, events: dict[str, float], out: Path) -> None:
    figure, (axes,) = plots.panels(1)
    began = fleet.events("step")[0]["time"]
    for index, name in enumerate(NAMES):
        steps = fleet.events("step", name)
        runs = [steps[at : at + PERIOD] for at in range(0, len(steps), PERIOD)]
        losses = [statistics.fmean(each["loss"] for each in run) for run in runs]
        axes.plot([e[-1]["time"] - began for e in runs], losses, label=name, **plots.style(index))
    for label, when in events.items():
        axes.axvline(when - began, color="grey", linestyle=":")
        axes.text(when - began, 0.97, f" {label}", transform=axes.get_xaxis_transform(), va="top")
    axes.set(xlabel="seconds", ylabel="training loss", title="Three sites, one model")
    axes.legend(loc="center right")
    plots.save(figure, out, "sites")


def main(argv: Sequence[str] | None = None) -> None:
    flags = parser_for(__doc__).parse_args(argv)
    steps, events = 400 if flags.quick else 1200, {}
    with tempfile.TemporaryDirectory() as folder, fleet_in(Path(folder, "logs")) as fleet:
        job = functools.partial(site, store := f"{folder}/store", steps)

        def when(name: str, share: float, what: str) -> None:
            fleet.wait(
                lambda: any(e["step"] >= share * steps for e in fleet.events("step", name)), 300
            )
            print(f"Step {fleet.events('step', name)[-1]['step']}: {what}", flush=True)
            events[what] = time.monotonic()

        for name in NAMES[:2]:
            fleet.start(name, job)
        when(NAMES[0], 0.2, f"{NAMES[2]} joins")
        fleet.start(NAMES[2], job)
        when(NAMES[2], 0.6, f"{NAMES[1]} is killed")
        fleet.kill(NAMES[1])
        fleet.wait(lambda: len(fleet.events("finished")) == 2, 300)
        for each in fleet.events("finished"):
            print(f"{each['site']} ends with a validation loss of {each['loss']:.4f}")
        print("\n$ hsgd status STORE")
        command(["status", store])
        plot(fleet, events, flags.out)
    print(f"\nWrote {flags.out / 'figures' / 'sites.png'}")


if __name__ == "__main__":
    main()
