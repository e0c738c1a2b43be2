"""One picture of a run, from its log."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from hsgd.telemetry.log import read_log, surviving


def plot_run(log: Path, picture: Path) -> None:
    records = surviving(read_log(log))
    figure = Figure(figsize=(11, 7), layout="constrained")
    (loss, held_out), (divergence, traffic) = figure.subplots(2, 2)

    def curve(axes: Any, event: str, field: str, **style: Any) -> None:
        chosen = [record for record in records if record["event"] == event]
        axes.plot([r["step"] for r in chosen], [r[field] for r in chosen], ".-", **style)
        axes.set(xlabel="step")
        axes.grid(alpha=0.3)

    curve(loss, "training", "loss")
    loss.set(title="Training loss, mean over workers", ylabel="loss")
    curve(held_out, "evaluation", "value")
    held_out.set(title="Averaged model on held-out data", ylabel=records[0]["metric"])
    curve(divergence, "divergence", "upward", label="upward (between groups)")
    curve(divergence, "divergence", "downward", label="downward (inside groups)")
    divergence.set(title="Gradient divergence after global rounds", ylabel="squared distance")
    divergence.set_ylim(bottom=0)
    divergence.legend()

    levels = records[-1]["levels"]
    for shift, field, label in (
        (-0.2, "bytes", "H-SGD, measured"),
        (0.2, "all_reduce_bytes", "all-reduce at every step, computed"),
    ):
        places = [at + shift for at in range(len(levels))]
        bars = traffic.bar(places, [level[field] / 1e6 for level in levels], 0.4, label=label)
        traffic.bar_label(bars, fmt="{:,.1f}")
    traffic.set_xticks(range(len(levels)), [level["name"] for level in levels])
    traffic.set(title="Sent by all workers", ylabel="MB")
    traffic.margins(y=0.45)
    traffic.legend(loc="upper center")
    figure.savefig(picture, dpi=120)
