"""Running many seeded runs side by side, keeping each result, and comparing them."""

from __future__ import annotations

import contextlib
import json
import signal
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from tqdm import tqdm

from experiments.common.images import load
from experiments.common.intervals import Results, interval
from experiments.common.reporting import kept, parser_for, path_for, save_json
from experiments.paper.workload import Curves, Setting, simulate
from hsgd.data.errors import DataError
from hsgd.data.labelled import DEBIAN_FASHION_MNIST
from hsgd.launch import available_cores, forking_context


@dataclass(frozen=True)
class Finding:
    title: str
    claim: str
    #: Markdown, computed from the results.
    verdict: str
    details: str
    #: The experiment's module, which also names its plot.
    name: str

    def markdown(self) -> str:
        return (
            f"## {self.title}\n\n**Claim.** {self.claim}\n\n**Verdict.** {self.verdict}\n\n"
            f"![{self.title}](figures/{self.name}.png)\n\n{self.details.strip()}\n\n"
            f"`python -m experiments.paper.{self.name}`\n"
        )


class Study:
    """The set-up that the experiments share. Finished runs are kept in ``out/runs``."""

    def __init__(self, description: str | None, argv: Sequence[str] | None) -> None:
        parser = parser_for(description)
        parser.add_argument(
            "--data", help='a Fashion-MNIST or CIFAR-10 (binary) folder, or "digits"'
        )
        parser.add_argument("--seeds", type=int, help="default: 10")
        parser.add_argument("--steps", type=int, help="a multiple of 100; default: 1000")
        parser.add_argument("--device", default="cpu", help="default: %(default)s")
        flags = parser.parse_args(argv)
        self.quick: bool = flags.quick
        self.out: Path = flags.out
        self.seeds: int = (2 if self.quick else 10) if flags.seeds is None else flags.seeds
        steps = (100 if self.quick else 1000) if flags.steps is None else flags.steps
        if self.seeds < 2 or steps < 100 or steps % 100:
            parser.error("a confidence band needs --seeds 2 or more, and --steps a multiple of 100")
        data = flags.data or _default_data()
        try:
            self.data_name = load(data).name
        except DataError as error:
            parser.error(str(error))
        as_in_paper = self.data_name == "CIFAR-10"
        self.workers, self.local, self.far = (10, 10, 50) if as_in_paper else (20, 5, 50)
        self._base = Setting(data, self.workers, (), "random", steps, self.far, device=flags.device)
        self._pool: ProcessPoolExecutor | None = None

    def run(self, *schedule: tuple[int, int], **changes: Any) -> Setting:
        """A run with these (period, number of groups) levels."""
        return replace(self._base, schedule=schedule, **changes)

    def results(self, title: str, runs: Mapping[str, Setting]) -> dict[str, Results]:
        seeded = {
            name: [replace(run, seed=s) for s in range(self.seeds)] for name, run in runs.items()
        }
        missing = dict.fromkeys(
            r for each in seeded.values() for r in each if not self._path(r.key).exists()
        )
        if missing:
            jobs = [
                self._workers().submit(_simulate_to, run, self._path(run.key)) for run in missing
            ]
            for job in tqdm(as_completed(jobs), title, len(jobs), unit="run", disable=None):
                job.result()
        return {
            name: _stacked([self._read(run.key) for run in each]) for name, each in seeded.items()
        }

    def kept(self, key: object, compute: Callable[[], Any]) -> Any:
        return kept(self.out / "runs", key, compute)

    def close(self) -> None:
        if self._pool is not None:
            for process in self._pool._processes.values():
                process.kill()
            self._pool.shutdown(cancel_futures=True)

    def _read(self, key: object) -> Any:
        return json.loads(self._path(key).read_text())

    def _path(self, key: object) -> Path:
        return path_for(self.out / "runs", key)

    def _workers(self) -> ProcessPoolExecutor:
        if self._pool is None:
            count = available_cores() if self._base.device == "cpu" else 1
            self._pool = ProcessPoolExecutor(count, forking_context(), _prepare)
        return self._pool


@contextlib.contextmanager
def open_study(description: str | None, argv: Sequence[str] | None) -> Iterator[Study]:
    try:
        with contextlib.closing(Study(description, argv)) as study:
            yield study
    except KeyboardInterrupt:
        sys.exit("Interrupted. Finished runs are kept: the same command carries on.")


def run_alone(experiment: Callable[[Study], Finding], description: str | None) -> None:
    with open_study(description, None) as study:
        print(experiment(study).markdown().replace("](figures/", f"]({study.out}/figures/"))


def final(results: Results, field: str = "accuracy") -> NDArray[np.float64]:
    return results[field][:, -1]


def ordering(descending: Mapping[str, NDArray[np.float64]]) -> str:
    """Whether each entry exceeds the next, by paired differences over seeds; or else a bound."""
    gaps = {
        f"{high} against {low}": interval(descending[high] - descending[low])
        for high, low in pairwise(descending)
    }
    broken = [f"{pair} ({e[0]:+.2g} ± {e[1]:.2g})" for pair, e in gaps.items() if sum(e) < 0]
    close = [
        f"{pair}: any lead is under {gap + error:.2g} points, and any lag under {error - gap:.2g}"
        for pair, (gap, error) in gaps.items()
        if abs(gap) <= error
    ]
    if broken:
        return f"Does not hold for {'; '.join(broken)}."
    if close:
        extent = "No" if len(close) == len(gaps) else "Holds in part. No"
        return f"{extent} difference shows for {'; '.join(close)}."
    return "Holds."


def first_reaching(results: Results, accuracy: float) -> NDArray[np.float64]:
    """For each seed, the first evaluated step with that accuracy, or infinity."""
    return np.where(results["accuracy"] >= accuracy, results["step"], np.inf).min(1)


def _default_data() -> str:
    if DEBIAN_FASHION_MNIST.is_dir():
        return str(DEBIAN_FASHION_MNIST)
    print(
        "Fashion-MNIST was not found (give --data FOLDER, or install Debian's "
        "dataset-fashion-mnist): using scikit-learn's digits."
    )
    return "digits"


def _prepare() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    torch.set_num_threads(1)


def _simulate_to(run: Setting, path: Path) -> None:
    save_json(path, simulate(run))


def _stacked(curves: Sequence[Curves]) -> Results:
    return {field: np.array([each[field] for each in curves]) for field in curves[0]}
