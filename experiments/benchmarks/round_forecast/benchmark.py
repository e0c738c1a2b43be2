"""How well a probe of the network predicts the time of rounds, and how long probing takes."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Sequence

import torch.distributed as dist

import hsgd
from experiments.common import rounds
from experiments.common.reporting import Target, parser_for, table, target_table
from experiments.common.testbed import Sites, TestBedUnavailable
from hsgd import Level, Network
from hsgd.launch import LocalWorkers
from hsgd.planning.network import Model

#: Each rank's site, and Mbit/s.
BEDS = [([0, 1, 1, 0], 200), ([1, 0, 0, 1], 40), ([2, 0, 1, 0, 2, 1], 100), ([0, 1] * 4, 100)]
#: The codec of a global round, or "inner" for one inside the sites; and millions of values.
ROUNDS = [(None, 1), (None, 3), ("int8", 3), ("int4", 3), ("inner", 3)]


def timed_probe() -> tuple[Network, float]:
    dist.barrier()
    started = time.perf_counter()
    return hsgd.probe_network(), time.perf_counter() - started


def round_seconds(pool: LocalWorkers, levels: list[Level], values: int, repeats: int) -> float:
    pool.run(rounds.enter_hsgd, "hsgd", (8, values // 8), levels, timeout=300)
    return rounds.race(pool, ["hsgd"], repeats)["hsgd"].milliseconds / 1e3


def main(argv: Sequence[str] | None = None) -> None:
    quick, rows = parser_for(__doc__).parse_args(argv).quick, []
    errors: dict[str, list[float]] = {"exact global": [], "compressed global": [], "inner": []}
    for site_of_rank, megabits in BEDS[: 1 if quick else None]:
        try:
            sites = Sites(max(site_of_rank) + 1, megabits)
        except TestBedUnavailable as error:
            sys.exit(str(error))
        with contextlib.closing(sites), sites.workers(site_of_rank) as pool:
            network, probing = pool.run(timed_probe, timeout=300)[0]
            found = [[site_of_rank[w] for w in group] for group in network.tiers[-2].groups]
            row, depth = [], len(network.tiers)
            for kind, millions in ROUNDS:
                values, inner = millions * 10 ** (4 if quick else 6), kind == "inner"
                last = {} if inner else {"compress": kind}
                levels = network.levels(
                    [1] * (depth - 1) + [1000 if inner else 1], [{}] * (depth - 1) + [last]
                )
                predicted = network.round_seconds(
                    Model(values, 4 * values), levels[: depth - inner]
                )
                measured = round_seconds(pool, levels, values, 15 if inner else 5)
                sort = "inner" if inner else "compressed global" if kind else "exact global"
                errors[sort].append(100 * abs(predicted / measured - 1))
                row.append(f"{1e3 * predicted:.0f} / {1e3 * measured:.0f}")
        rows.append([f"{megabits} Mbit/s", found, f"{probing:.1f}", *row])
    names = (f"{kind or 'exact'}, {4 * millions} MB" for kind, millions in ROUNDS)
    print("Predicted / measured ms:\n\n" + table(["link", "sites found", "probe, s", *names], rows))
    print(
        target_table(
            Target(f"{k} rounds: largest error, %", max(e), at_most=20) for k, e in errors.items()
        )
    )
