"""The flags of the commands."""

from __future__ import annotations

import argparse
import contextlib
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from hsgd import __version__
from hsgd.cli import quantities
from hsgd.planning.planner import LONGEST, OPTIONS
from hsgd.planning.workload import INNER
from hsgd.schedule.level import CODEC_NAMES

_Section = Callable[[str], Callable[..., object]]
#: What `hsgd run` can do, and the argument that each takes.
RUN_VERBS = (
    dict.fromkeys(["pause", "resume", "stop", "reopen", "history", "kept"], "")
    | dict.fromkeys(["evict", "admit", "trust"], "NAME")
    | {"keep": "[ROUND]", "release": "ROUND", "rewind": "ROUND", "quorum": "SITES"}
)


class UsageError(ValueError):
    """The flags cannot work. Shown as one line."""


@dataclass(frozen=True)
class StoreOption:
    """The value may be a secret, so it is left out wherever the flags are shown or logged."""

    name: str
    value: str = field(repr=False)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


class _Noted(argparse.Action):
    """For a flag whose default must not replace what a resumed run had."""

    def __call__(self, _: object, flags: argparse.Namespace, value: Any, *__: object) -> None:
        vars(flags).update({self.dest: value, f"{self.dest}_given": True})


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="hsgd", description="Hierarchical local SGD for PyTorch.")
    parser.add_argument("--version", action="version", version=f"hsgd {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, add_flags, summary in (
        ("train", _train, "Train a many-channel vision transformer, here or under torchrun."),
        ("export", _export, "Write the model of a run in an object store as safetensors."),
        ("predict", _predict, "Write a trained model's forecasts, classes or reconstructions."),
        ("check", _check, "Verify rounds and a checkpoint on a cluster, and print its links."),
        ("status", _status, "Show a run's progress and its sites. Exits with 3 if it has stalled."),
        ("run", _run, "Pause, stop, rewind or otherwise steer a run in an object store."),
        ("combine", _combine, "Work out a run's means beside its bucket, to spare the sites."),
        ("report", _report, "Draw one or more runs on one HTML page, from logs or stores."),
        ("plan", _plan, "Choose levels, from a run's logs or from a cluster's stated figures."),
        ("schedule", _schedule, "Choose each site's hours, by forecasts of carbon or price."),
    ):
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        add_flags(functools.partial(_section, command))
        if name not in ("check", "schedule"):
            _store_access(_section(command, "access to a store"))
    return parser


def _section(command: argparse.ArgumentParser, title: str) -> Callable[..., object]:
    group = command.add_argument_group(title)

    def add(*names: str, help: str, **options: Any) -> object:
        suffix = " (default: %(default)s)" if "default" in options else ""
        return group.add_argument(*names, help=help + suffix, **options)

    return add


def _store_access(add: Callable[..., object]) -> None:
    add("--store-option", action="append", type=_option, metavar="NAME=VALUE",
        help="for obstore, as in endpoint=https://minio.example; give it for each")  # fmt: skip
    add("--key-file", type=_path, metavar="FILE", help="holds the run's key (default: HSGD_KEY)")
    add("--key", type=_no_key, help=argparse.SUPPRESS)


def _status(section: _Section) -> None:
    add = section("the run")
    add("store", help="its URL or folder")
    add("--watch", type=_not_negative, metavar="SECONDS", help="for heartbeats (default: two)")
    add("--json", action="store_true", help="one object on one line")
    add("--follow", action="store_true", help="show each change, until the run ends or stalls")
    add("--every", type=_positive, default=2, metavar="SECONDS", help="between two looks")


def _combine(section: _Section) -> None:
    add = section("the run")
    add("store", help="its URL or folder, which need not hold the run yet")
    add("--timeout", type=_positive, default=600, help="seconds to wait for a store that is away")
    add("--device", default="cpu", help="or an accelerator, such as cuda")


def _run(section: _Section) -> None:
    add, verbs = section("the run"), (" ".join(each).strip() for each in RUN_VERBS.items())
    add("store", help="its URL or folder")
    add("verb", choices=RUN_VERBS, metavar="VERB", help=", ".join(verbs))
    add("argument", nargs="?", help="the verb's")


def _check(section: _Section) -> None:
    add = section("the cluster")
    add("--workers", type=_whole(2), help="without torchrun (default: 4, or one a GPU, at least 2)")
    add("--device", help="cpu, or an accelerator such as cuda (default: the one that is found)")
    add("--out", type=_path, help="where to try the checkpoint (default: the temporary folder)")
    add("--timeout", type=_positive, default=120, help="seconds to wait for another worker")


def _report(section: _Section) -> None:
    add = section("runs")
    add("runs", nargs="+", metavar="RUN", help="a store's URL or folder, a run's logs, or one log")
    add("-o", "--out", type=_path,
        help="the page (default: report.html, beside logs; for a store, here)")  # fmt: skip
    add("--tensorboard", type=_path, metavar="FOLDER",
        help="for its files (default: beside the page, for a run across sites)")  # fmt: skip


def _plan(section: _Section) -> None:
    add = section("a run, whose figures the flags below replace")
    add("run", nargs="?", metavar="RUN", help="a folder that a Monitor has written, or a store")

    add = section("the cluster, with a figure for each tier, innermost first")
    add("--tree", nargs="+", type=_whole(1), metavar="N", help="8 4 is 4 groups of 8 workers")
    add("--megabits", "--speed", nargs="+", type=quantities.megabits,
        help="that a worker or group can send, as in 100Mbit (inner tiers: 25Gbit)")  # fmt: skip
    add("--latency-ms", nargs="+", type=quantities.milliseconds, help="of one message (default: 0)")
    add("--through", choices=["store", "combiner"],
        help="the last tier's sites share only a store, or one with the combiner")  # fmt: skip
    add(
        "--coding-ns",
        type=_not_negative,
        help="to compress and restore a value (default: 10, as a CPU)",
    )

    add = section("the workload")
    add("--step-ms", type=quantities.milliseconds, help="one step, with no round")
    add("--parameters", type=quantities.count, help="that each rank holds, as in 1.3B")
    add("--bytes-each", type=_positive, help="of a parameter (default: 4)")
    add("--noise", type=_positive, help="the variance of one worker's minibatch gradient")
    add("--divergence", nargs="+", type=_not_negative, help="for each tier, without that noise")
    add("--inner", choices=INNER, help="the kind of inner optimizer (default: adam)")
    add("--steps", type=_whole(1), help="of the run")

    add = section("the choice")
    add("--levels", help='price these instead, as in "[Level(5, group_size=8), Level(50)]"')
    add("--options", nargs="*", choices=OPTIONS, default=list(OPTIONS), help="that it may use")
    add("--longest", type=_whole(1), default=LONGEST, help="period")


def _schedule(section: _Section) -> None:
    add, span = section("the job"), {"type": quantities.duration, "metavar": "DURATION"}
    add("--site", nargs="+", action="append", required=True,
        metavar=("NAME FILE SPEED KW", "KEY=VALUE"),
        help="its forecast as CSV, work a second and kilowatts; zone=, unit=, ...")  # fmt: skip
    add("--work", type=quantities.count, required=True, help="such as samples, as in 2.5B")
    add("--deadline", type=quantities.deadline, required=True, help="a time, or as in 72h")
    add("--start", type=quantities.moment, help="(default: now, or the forecasts' start)")
    add("--quorum", type=_whole(1), default=1, help="the fewest sites that train at a time")
    add("--shortest", **span, default="1h", help="stretch of training")
    add("--slot", **span, help="(default: the longest of the forecasts' steps)")
    add("--fill-gaps", **span, default="0h", help="the longest gap in a forecast to fill in")
    add("-o", "--out", type=_path, default="hours.json", help="with a plot beside it")
    add = section("what the files do not state: for all sites, or as KEY=VALUE after one --site")
    add("--zone", help="of the times, as in Europe/Berlin, UTC or UTC+2")
    add("--unit", help="of the values, as in g/kWh, lbs/MWh or EUR/MWh")
    add("--time", metavar="NAME", help="the column of times")
    add("--column", metavar="NAME", help="the column of values")
    add("--stamps", choices=("start", "end"), help="which of these a time is to its period")
    add("--dates", choices=("day-first", "month-first"), help="how to read 01/02/2020")


def _reading(add: Callable[..., object]) -> None:
    add("--variable", nargs="+", metavar="NAME", help="which of a file's arrays to use")
    add("--select", nargs="+", type=_entry, metavar="AXIS=INDEX", help="one entry of a named axis")
    add("--layout", help="bands-first, bands-last, or the axes as letters from t, c, h and w")
    add("--fill-value", type=float, help="marks missing values (default: the file's, or -9999)")
    add("--ignore-coordinates", action="store_true", help="match pixels and frames by position")
    add("--extrapolate", action="store_true", help="take data far outside the model's range")
    add("--cache", type=_path, help="folder for normalised data (default: ~/.cache/hsgd)")


def _export(section: _Section) -> None:
    add = section("the model")
    add("store", help="the run's URL or folder")
    add("-o", "--out", type=_path, metavar="FILE", help="(default: RUN-round-R.safetensors)")
    add("--round", type=_whole(0), help="one that the store has kept (default: the newest)")


def _predict(section: _Section) -> None:
    add = section("the prediction")
    add("model", metavar="MODEL", help="a run's folder, its model.safetensors, or its store")
    add("data", nargs="+", metavar="DATA", help="as for train's --data")
    add("-o", "--out", type=_path, required=True, metavar="FILE", help="ending in .nc or .tif")
    add("--round", type=_whole(0), help="one that a store has kept (default: the newest)")
    add("--frame", type=int, help="to forecast from, counted from 0 (default: the last)")
    add("--date", help="of that frame, as in 1993-01-16, where the data does not give it")
    add("--device", default="cpu", help="or an accelerator, such as cuda")
    _reading(section("data (default: as in training, for files of the same format)"))


def _train(section: _Section) -> None:
    add = section("hierarchy")
    add("--workers", type=_whole(1), help="how many (default: 4; under torchrun, all ranks)")
    add("--groups", type=_groups, help='how many, or "host" for one per machine (default: 2)')
    add("-I", "--I", "--local-period", dest="local_period", type=_whole(1),
        help="steps between rounds inside a group (default: 5)")  # fmt: skip
    add("-G", "--G", "--global-period", dest="global_period", type=_whole(1), default=50,
        help="steps between global rounds; with --auto, between reports of the loss")  # fmt: skip
    add("--auto", action="store_true", help="measure, and choose the groups, periods and options")
    add("--algorithm", choices=["auto", "tiered", "flat"], default="auto", help="of the all-reduce")
    add("--timeout", type=_positive, default=600, help="seconds to wait for another worker")
    add("--outer-storage", default="device", metavar="device|host|FOLDER",
        help="where outer optimizers and compression keep their state")  # fmt: skip

    for prefix, title in (("--", "between groups"), ("--local-", "inside groups")):
        add = section(f"options for the rounds {title}")
        add(f"{prefix}compress", choices=CODEC_NAMES, help="with error feedback, but for int2")
        add(f"{prefix}top-k", type=_positive, metavar="SHARE", help="send only the largest values")
        if prefix == "--":
            add("--residual-in-model", action="store_true", help="and not in a buffer")
            add(
                "--scale-inner", action="store_true", help="fit AdamW to a group's share of a batch"
            )
        add(f"{prefix}mean-residual", action="store_true", help="under int2, for the mean alone")
        add(f"{prefix}aggregate", choices=["median"], help="in place of the mean")
        add(f"{prefix}flat-spectrum", action="store_true", help="in the outer step (momentum 0.6)")
        add(f"{prefix}adaptive-rate", action="store_true", help="longer where changes differ")
        add(f"{prefix}eager", action="store_true", help="guess an overlapped round's outer step")
        add(f"{prefix}overlap-steps", type=_whole(0), metavar="K", help="land K steps later")
        add(f"{prefix}fragments", type=_whole(1), metavar="F", help="parts that take turns")
        add(f"{prefix}outer-lr", type=_positive, metavar="LR", help="of an outer SGD (default: 1)")
        add(f"{prefix}outer-momentum", type=_positive, metavar="M", help="its Nesterov momentum")
        add(f"{prefix}correct-drift", action="store_true", help="with control variates")
        add(
            f"{prefix}participation", type=_positive, metavar="P", help="the share that contributes"
        )
        add(f"{prefix}average-state-every", type=_whole(1), metavar="M",
            help="also average AdamW's moments, in every M-th round")  # fmt: skip

    add = section("data")
    add("--data", nargs="+", metavar="NAME|PATH",
        help="indian-pines (the default, if installed), synthetic, storm, winds; or .npy, .npz, "
        ".mat, ENVI, TIFF, NetCDF or Zarr, joined in time or stacked as channels")  # fmt: skip
    _reading(add)
    add("--ram", type=_whole(1), default=512, help="MiB of data that each process keeps in RAM")

    add = section("labels")
    add("--labels", type=_path, help="an image of whole numbers (default: one beside the data)")
    add("--label-variable", metavar="NAME", help="which array holds them")
    add("--unlabelled", nargs="+", type=int, metavar="VALUE",
        help="values that are no class (default: the negative ones, or else 0)")  # fmt: skip
    add("--classes", type=_whole(2), help="how many, if they are so many as to look like a field")

    add = section("task")
    add("--task", choices=["classify", "mae", "forecast"],
        help="by default forecast for a series, classify with labels, and else mae")  # fmt: skip
    add("--skew", type=_positive, default=0.5, help="classify: Dirichlet alpha; less skews more")
    add("--lead", type=_whole(1), default=3, help="forecast: up to this many frames ahead")
    add("--season", type=_whole(1), help="forecast: frames in a year (default: from the dates)")
    add("--window", type=_whole(1), help="the side of one sample, in pixels (default: by task)")

    add = section("model")
    add("--model-parallel", type=_whole(1), default=1, help="processes that make up each worker")
    add("--aggregation", choices=["attention", "linear", "exact"], default="attention",
        help="D-CHAG's -C or -L, or the baseline's own function")  # fmt: skip
    add("--partitions", type=_whole(1), help="of the channels (default: --model-parallel)")
    add("--patch", type=_whole(1), help="the side of a patch, in pixels (default: by task)")
    add("--dim", type=_whole(2), default=48, help="the transformer's width")
    add("--depth", type=_whole(1), default=2, help="its blocks")
    add("--heads", type=_whole(1), default=4, help="its attention heads")
    add("--bf16", action="store_true", help="compute under bfloat16 autocast")
    add("--recompute", action="store_true", help="activation checkpointing")

    add = section("training")
    add("--steps", type=_whole(1), help="for each worker (default: by task)")
    add("--batch-size", type=_whole(1), help="for each worker (default: by task)")
    add("--lr", type=_positive, default=2e-3, action=_Noted, help="AdamW's peak learning rate")
    add("--seed", type=_whole(0), default=0, help="for weights, splits and batches")
    add("--device", default="cpu", help="or an accelerator, such as cuda: one for each process")
    add("--out", type=_path, help="folder for the log and plots (default: a new one in runs/)")

    add = section("sites")
    add("--store", metavar="URL|FOLDER", help="join the run there: -G then spans separate jobs")
    add("--site", metavar="NAME", help="this job's")
    add("--quorum", type=_whole(1), help="the fewest sites that make a round")
    add("--grace", type=_positive, default=30, help="seconds to wait for more sites than that")

    add = section("faults")
    add("--checkpoint-every", type=_whole(0), metavar="STEPS",
        help="0 saves only on SIGTERM (default: about ten times a run)")  # fmt: skip
    add("--keep", type=_whole(1), default=2, help="how many checkpoints")
    add(
        "--resume", action="store_true", help="carry on from the checkpoint in --out, if it has one"
    )
    add("--on-nonfinite", choices=["raise", "heal"], default="raise", help="for NaN on a worker")

    add = section("energy")
    add("--watts", type=_positive, help="of each process, for an estimate where no meter is found")
    add("--hours", type=_path, metavar="FILE", help="train only in those of hsgd schedule")
    add("--pause-file", type=_path, metavar="FILE", help="pause while it exists")
    add("--carbon-intensity", type=_not_negative, metavar="G/KWH", help="for the report's CO2")


def _whole(minimum: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if text.isdecimal() and int(text) >= minimum:
            return int(text)
        raise argparse.ArgumentTypeError(f"expected a whole number from {minimum}, got {text!r}")

    return parse


def _entry(text: str) -> tuple[str, int]:
    axis, _, index = text.rpartition("=")
    if not axis or not index.removeprefix("-").isdecimal():
        raise argparse.ArgumentTypeError(f"expected AXIS=INDEX, as in number=0, got {text!r}")
    return axis, int(index)


def _no_key(_: str) -> NoReturn:
    """Without this flag, argparse would repeat the key as an unknown argument."""
    raise argparse.ArgumentTypeError("others can see a command line: use --key-file or HSGD_KEY")


def _option(text: str) -> StoreOption:
    name, has_value, value = text.partition("=")
    if not (name and has_value):  # The text may be a secret, so it is not repeated.
        raise argparse.ArgumentTypeError("expected NAME=VALUE")
    return StoreOption(name, value)


def _groups(text: str) -> int | str:
    return text if text == "host" else _whole(1)(text)


def _not_negative(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a finite number from 0, got {text!r}")


def _positive(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a positive number, got {text!r}")


def _path(text: str) -> Path:
    """A shell leaves the tilde of ``--out=~/run`` as it is."""
    return Path(text).expanduser()
