"""Three unequal sites train one language model. One is late, one is killed, and one leaves.

Each runs the script in ``experiments/common/pretraining.py``, and they meet in a folder.
"""

from __future__ import annotations

import itertools
import statistics
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from experiments.common import plots
from experiments.common.audit import audit
from experiments.common.fleet import Event, fleet_in
from experiments.common.pretraining import Run
from experiments.common.reporting import parser_for
from experiments.common.scenarios import UNEQUAL, Scenario
from hsgd.cli.main import main as command

_UPDATES_IN_A_POINT = 20


def plot(updates: Sequence[Event], events: Mapping[str, float], out: Path) -> None:
    figure, (losses, rates) = plots.panels(2)
    began = updates[0]["time"]
    for index, name in enumerate(UNEQUAL):
        own = (update for update in updates if update["site"] == name)
        for nth, (_, of_job) in enumerate(itertools.groupby(own, lambda update: update["job"])):
            job, style = list(of_job), plots.style(index)
            starts = range(0, len(job), _UPDATES_IN_A_POINT)
            points = [job[at : at + _UPDATES_IN_A_POINT] for at in starts]
            seconds = [statistics.fmean(u["time"] for u in point) - began for point in points]
            for axes, key in ((losses, "loss"), (rates, "rate")):
                means = [statistics.fmean(update[key] for update in point) for point in points]
                axes.plot(seconds, means, label=None if nth else name, **style)
    for label, when in events.items():
        for axes in (losses, rates):
            axes.axvline(when - began, color="grey", linestyle=":")
        place = losses.get_xaxis_transform()
        losses.text(when - began, 0.97, label, transform=place, rotation=90, ha="right", va="top")
    losses.set(xlabel="seconds", ylabel="training loss", title="Three sites, one model")
    rates.set(xlabel="seconds", ylabel="learning rate", title="One schedule")
    rates.legend(loc="upper right")
    plots.save(figure, out, "sites")


def main(argv: Sequence[str] | None = None) -> None:
    flags = parser_for(__doc__).parse_args(argv)
    run, events = Run(2_400, period=4) if flags.quick else Run(14_400), {}
    with tempfile.TemporaryDirectory() as folder, fleet_in(Path(folder, "logs")) as fleet:
        scenario = Scenario(fleet, Path(folder, "store"), run)

        def announce(event: str) -> None:
            print(f"At {scenario.progress:.0%} of the data, {event}", flush=True)
            events[event] = time.monotonic()

        for name, site in UNEQUAL.items():
            milliseconds = 1e3 * site.slowness * run.step_seconds
            print(f"{name} takes {site.batch_size} samples a step, in {milliseconds:.0f} ms")
        scenario.disturbed(announce)
        for end in fleet.events("finished"):
            print(f"{end['site']} ends at step {end['steps']}, validation loss {end['loss']:.4f}")
        found = audit(updates := fleet.events("update"), scenario.records, run)
        print(
            f"Of {run.samples:,} samples, {found.missing} are missing and {found.repeated} are "
            f"repeated. {found.redone} were lost with a site, and dealt again."
        )
        print("\n$ hsgd status STORE")
        command(["status", str(scenario.store)])
        plot(updates, events, flags.out)
    print(f"\nWrote {flags.out / 'figures' / 'sites.png'}")


if __name__ == "__main__":
    main()
