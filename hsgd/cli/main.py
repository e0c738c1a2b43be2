"""The entry point: check the flags, start or join the workers, and report failures briefly."""

from __future__ import annotations

import os
import signal
import sys
from argparse import Namespace
from collections.abc import Sequence

from hsgd.cli import devices, ranks, settings
from hsgd.cli.check import check
from hsgd.cli.export import export_model
from hsgd.cli.flags import UsageError, build_parser
from hsgd.cli.plan import print_plan
from hsgd.cli.predict import predict
from hsgd.cli.report import write_report
from hsgd.cli.schedule import print_schedule
from hsgd.cli.status import print_status
from hsgd.cli.steering import steer
from hsgd.cli.train import train
from hsgd.data.errors import DataError
from hsgd.errors import CheckpointError, SyncError
from hsgd.launch import WorkerFailed

_SIMPLE = {
    "report": write_report,
    "plan": print_plan,
    "run": steer,
    "predict": predict,
    "export": export_model,
    "schedule": print_schedule,
}


def main(argv: Sequence[str] | None = None) -> int:
    try:
        flags = build_parser().parse_args(argv)
        if flags.command == "check":
            return 0 if _check(flags) else 1
        if flags.command == "status":
            return print_status(flags)
        if flags.command != "train":
            _SIMPLE[flags.command](flags)
        elif not _train(flags):
            advice = f"Saved and stopped. To carry on, add: --resume --out {flags.out}"
            print(advice, file=sys.stderr)
            return 128 + signal.SIGTERM
    except (UsageError, DataError) as error:
        return _report(error, 2)
    except WorkerFailed as error:
        return _report(error.summary, 1)
    except (SyncError, CheckpointError) as error:
        return _report(error, 1)
    except KeyboardInterrupt:
        return _report("interrupted", 130)
    return 0


def _report(error: object, code: int) -> int:
    print("hsgd: error:", " ".join(str(error).split()), file=sys.stderr)
    return code


def _check(flags: Namespace) -> bool:
    flags.device = flags.device or devices.best_kind()
    usual = 4 if flags.device == "cpu" else max(devices.count_of(flags.device), 2)
    workers = ranks.launched() or flags.workers or usual
    if workers < 2 or flags.workers not in (None, workers):
        raise UsageError("check needs two or more workers; under torchrun, they are all the ranks")
    here = ranks.on_this_machine(workers)
    # Sharing GPUs changes the back end, on which several hosts could then disagree.
    if here < workers or not devices.are_shared(flags.device, here):
        devices.require(flags.device, here)
    return ranks.run(check, flags, workers)


def _train(flags: Namespace) -> bool:
    leader = not ranks.launched() or os.environ["RANK"] == "0"
    settings.resolve_sites(flags)
    settings.resolve_hierarchy(flags, ranks.launched())
    settings.resolve_model(flags)
    settings.resolve_hours(flags)
    processes = flags.workers * flags.model_parallel
    devices.require(flags.device, ranks.on_this_machine(processes))
    if flags.resume and flags.out is None:
        raise UsageError("--resume needs the run's folder as --out")
    restarted = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
    flags.resume |= (flags.out is not None and restarted) or settings.is_requeued(flags)
    settings.resolve_task(flags, announce=leader)
    if leader:
        flags.out, _claim = settings.output_folder(flags.out, flags.resume)
        settings.resolve_run(flags)  # Only one rank describes the data. The workers then read it.
    return ranks.run(train, flags, processes)
