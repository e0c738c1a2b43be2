"""What every experiment shares: its flags, its table of targets and its file of results."""

from __future__ import annotations

import argparse
import hashlib
import json
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any


def parser_for(description: str | None) -> argparse.ArgumentParser:
    # By itself, argparse would call every benchmark "__main__.py".
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    command = f"python -m {spec.name.removesuffix('.__main__')}" if spec else None
    parser = argparse.ArgumentParser(command, description=description)
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to check that it runs")
    parser.add_argument("--out", type=Path, default=Path("results"), help="default: %(default)s")
    return parser


@dataclass(frozen=True)
class Target:
    what: str
    measured: float
    at_least: float | None = None
    at_most: float | None = None

    def row(self) -> tuple[str, ...]:
        if self.at_least is not None:
            goal, met = f"≥ {self.at_least:g}", self.measured >= self.at_least
        else:
            assert self.at_most is not None
            goal, met = f"≤ {self.at_most:g}", self.measured <= self.at_most
        return self.what, f"{self.measured:.4g}", goal, "met" if met else "MISSED"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines) + "\n"


def target_table(targets: Iterable[Target]) -> str:
    return table(["target", "measured", "goal", ""], (target.row() for target in targets))


def resident_megabytes(field: str) -> float:
    """This process's memory by Linux's count: "VmRSS" now, or "VmHWM" at its peak."""
    found = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert found is not None
    return int(found[1]) * 1024 / 1e6


def save_json(path: Path, results: Any) -> None:
    """Written whole or not at all, so that an interrupted run leaves no half file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(results))
    partial.replace(path)


def path_for(folder: Path, key: object) -> Path:
    return folder / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:20]}.json"


def kept(folder: Path, key: object, compute: Callable[[], Any]) -> Any:
    """``compute()``, or what it returned for this key before an interruption."""
    path = path_for(folder, key)
    if not path.exists():
        save_json(path, compute())
    return json.loads(path.read_text())
