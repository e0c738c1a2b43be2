"""The report's pictures, as SVG. No text from a log goes into them but valid names of sites."""

from __future__ import annotations

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from hsgd.telemetry.run import Table

#: Okabe and Ito's colours, which colour-blind readers can tell apart.
RUN_COLOURS = "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"
PHASE_COLOURS = "#009E73", "#E69F00", "#CC79A7", "#0072B2"
LEVEL_COLOURS = "#222222", "#999999", "#8C510A"
SITE_COLOURS = "#009E73", "#E69F00", "#DDDDDD"
SPENT_COLOURS = "#009E73", "#E69F00", "#56B4E9", "#CC79A7", "#0072B2"
_GREY = "#B5B5B5"
#: Charts of sites share their time axis, and so their margins.
_WIDTH, _LEFT, _RIGHT = 10.8, 0.13, 0.99
_DASHES = "-", "--", ":"


def lines(
    curves: Sequence[tuple[int, Any, Any]],
    x_label: str,
    logarithmic: bool = False,
    levels: Sequence[float] = (),
    grey: Sequence[tuple[Any, Any]] = (),
) -> bytes:
    """Each curve is a run's number, and its x and y. ``levels`` are drawn across.

    The ``grey`` curves do not widen the range of values, since they may have diverged.
    """
    figure = Figure(figsize=(5.2, 2.9), layout="constrained")
    axes = figure.subplots()
    for run, x, y in curves:
        known = np.isfinite(x) & (np.abs(y) < 1e100)
        cycle, colour = divmod(run, len(RUN_COLOURS))
        style: Any = {"color": RUN_COLOURS[colour], "linestyle": _DASHES[cycle % len(_DASHES)]}
        axes.plot(x[known], y[known], marker="o" if known.sum() < 40 else "", ms=3, **style)
    for level, colour_of_level in zip(levels, LEVEL_COLOURS, strict=False):
        axes.axhline(level, color=colour_of_level, linestyle="--", linewidth=1.2)
    if logarithmic:
        _choose_scale(axes, [y for _, _, y in curves])
    if any(np.isfinite(y).any() for _, _, y in curves):
        axes.set_ylim(axes.get_ylim() if grey else None, auto=not grey)
    for x, y in grey:
        axes.plot(x, np.clip(y, -1e100, 1e100), color=_GREY, marker=".", ms=3, zorder=1)
    axes.set_xlabel(x_label)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    return _svg(figure)


def site_lines(
    curves: Sequence[tuple[Any, Any]], end: float, x_label: str, is_coloured: bool
) -> bytes:
    """A curve for each site, which breaks at NaN. Many sites share one faint colour."""
    figure, axes = _time_chart(2.8, end, x_label)
    for at, (x, y) in enumerate(curves):
        style: Any = {"color": RUN_COLOURS[at * is_coloured], "alpha": 1 if is_coloured else 0.35}
        shown = np.where(np.abs(y) < 1e100, y, np.nan)
        axes.plot(x, shown, marker="." if len(x) < 40 else "", linewidth=1.1, **style)
    _choose_scale(axes, [y for _, y in curves])
    axes.grid(alpha=0.25)
    return _svg(figure)


def site_timeline(
    labels: Sequence[str],
    shares: Table,
    end: float,
    x_label: str,
    crosses: Sequence[tuple[float, int]],
) -> bytes:
    """``shares`` are by site, stretch of time and kind. ``crosses`` are times and sites' rows."""
    figure, axes = _time_chart(
        0.6 + (0.36 if len(labels) < 12 else 0.22) * len(labels), end, x_label
    )
    edges = np.linspace(0, end, shares.shape[1] + 1)
    for row, tops in enumerate(0.86 * shares.cumsum(2).round(2)):
        base = row + 0.43
        for kind, colour in reversed(list(enumerate(SPENT_COLOURS))):
            # One step for a run of equal columns keeps the page small.
            starts = np.flatnonzero(np.diff(tops[:, kind], prepend=-1))
            if shares[row, :, kind].any():
                style: Any = {"baseline": base, "fill": True, "color": colour}
                axes.stairs(base - tops[starts, kind], [*edges[starts], end], **style)
    axes.plot(*np.reshape(crosses, (-1, 2)).T, "x", color="black", clip_on=False)
    axes.set_yticks(range(len(labels)), labels, fontsize=min(10, 150 / max(map(len, labels))))
    axes.set_ylim(len(labels) - 0.5, -0.5)
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
    return _svg(figure)


def timeline(workers: Sequence[int], phases: Table, last_step: int, named: set[int]) -> bytes:
    """``phases`` has seconds by worker, stretch of steps and phase. Each row shows their shares."""
    figure = Figure(figsize=(10.8, 0.6 + 0.36 * len(workers)), layout="constrained")
    axes, edges = figure.subplots(), np.linspace(0, last_step, phases.shape[1] + 1)
    shares = np.nan_to_num(phases / np.maximum(phases.sum(2, keepdims=True), 1e-12))
    tops = 0.86 * shares.cumsum(2)
    for row, top in enumerate(tops):
        base = row + 0.43
        for phase, colour in reversed(list(enumerate(PHASE_COLOURS))):
            axes.stairs(base - top[:, phase], edges, baseline=base, fill=True, color=colour)
    labels = [f"{'straggler: ' if each in named else ''}worker {each}" for each in workers]
    axes.set_yticks(range(len(workers)), labels)
    for worker, label in zip(workers, axes.get_yticklabels(), strict=True):
        label.set_fontweight("bold" if worker in named else "normal")
    axes.set(xlim=(0, last_step), ylim=(len(workers) - 0.5, -0.5), xlabel="step")
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)
    return _svg(figure)


def attendance(rounds: tuple[int, int], states: Any) -> bytes:
    """A row for each site, by its number, of indices into ``SITE_COLOURS``."""
    figure = Figure(figsize=(10.8, 0.6 + 0.3 * len(states)), layout="constrained")
    axes = figure.subplots()
    edges = np.linspace(rounds[0] - 0.5, rounds[1] + 0.5, states.shape[1] + 1)
    for row, own in enumerate(states, 1):
        for state, colour in enumerate(SITE_COLOURS):
            tops = row + 0.4 - 0.8 * (own == state)
            axes.stairs(tops, edges, baseline=row + 0.4, fill=True, color=colour, linewidth=0)
    axes.set_yticks(range(1, len(states) + 1), [f"site {at + 1}" for at in range(len(states))])
    axes.set(xlim=edges[[0, -1]], ylim=(len(states) + 0.5, 0.5), xlabel="round")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)
    return _svg(figure)


def _time_chart(height: float, end: float, x_label: str) -> tuple[Figure, Any]:
    figure = Figure(figsize=(_WIDTH, height))
    figure.subplots_adjust(left=_LEFT, right=_RIGHT, bottom=0.5 / height, top=1 - 0.1 / height)
    axes = figure.subplots()
    axes.set(xlim=(0, end), xlabel=x_label)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _choose_scale(axes: Any, curves: Sequence[Any]) -> None:
    values = np.concatenate([y[np.abs(y) < 1e100] for y in curves])
    if len(values) and 0 < 20 * values.min() < values.max():
        axes.set_yscale("log")


def _svg(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return buffer.getvalue()
