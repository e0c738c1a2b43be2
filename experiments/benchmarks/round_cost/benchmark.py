"""The memory and processor time of a round with options, beside a plain one."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from experiments.common import rounds
from experiments.common.reporting import Target, parser_for, save_json, table, target_table
from hsgd import Level
from hsgd.launch import LocalWorkers

_NESTEROV = functools.partial(torch.optim.SGD, lr=0.7, momentum=0.9, nesterov=True)
#: Each with its goal for extra memory, in models.
CASES = {
    "plain": (Level(1), None),
    "int4": (Level(1, compress="int4"), 2.4),
    "outer Nesterov": (Level(1, outer_optimizer=_NESTEROV), 1.45),
    "int4, outer Nesterov and overlap": (
        Level(2, compress="int4", outer_optimizer=_NESTEROV, overlap_steps=1),
        3.7,
    ),
}
TIMED = "plain", "int4", "outer Nesterov"


def extra_models(shape: rounds.Shape, level: Level) -> float:
    with LocalWorkers(2, import_once=True) as pool:
        extra = max(pool.run(rounds.extra_megabytes, shape, [level], timeout=600))
    return extra * 1e6 / (4 * shape[0] * shape[1])


def milliseconds(shape: rounds.Shape, repeats: int) -> dict[str, float]:
    with LocalWorkers(2, import_once=True) as pool:
        for name in TIMED:
            pool.run(rounds.enter_hsgd, name, shape, [CASES[name][0]], timeout=300)
        return {name: each.milliseconds for name, each in rounds.race(pool, TIMED, repeats).items()}


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parser_for(__doc__).parse_args(argv)
    # Tensors of 64 MiB are the worst case, since each is written whole.
    shapes = [(16, 2**16)] if arguments.quick else [(16, 2**22), (4, 2**24), (16, 2**24)]
    labels = [f"{count} × {4e-6 * size:.3g} MB" for count, size in shapes]
    memory = {
        name: [extra_models(each, level) for each in shapes] for name, (level, _) in CASES.items()
    }
    times = milliseconds(shapes[0], 1 if arguments.quick else 15)
    save_json(arguments.out / "round_cost.json", {"extra models": memory, "ms": times})
    rows = [
        (
            name,
            *(f"{each:.2f}" for each in memory[name]),
            f"{times[name]:.0f}" if name in times else "",
        )
        for name in CASES
    ]
    targets = [
        Target(f"{name}: extra models", max(memory[name]), at_most=goal)
        for name, (_, goal) in CASES.items()
        if goal is not None
    ]
    targets += [
        Target(f"{n}: time / plain", times[n] / times["plain"], at_most=1.7) for n in TIMED[1:]
    ]
    print(table(["round", *labels, f"ms, {labels[0]}"], rows), target_table(targets), sep="\n")
