"""The planner's figures for a run across sites, from its store or from a site's log."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from hsgd.planning import across, from_log
from hsgd.planning.estimates import GradientEstimate
from hsgd.planning.network import UNTIMED, Model, Network, Tier, default_coding
from hsgd.schedule.hierarchy import Hierarchy
from hsgd.schedule.level import Level
from hsgd.telemetry.run import reading
from hsgd.telemetry.site_time import link_seconds
from hsgd.telemetry.sites_run import SitesRun

_RECENT_POINTS = 32


class SiteFigures:
    """Describes the run as so many sites like one of them, each with that one's link to the store.

    Attributes:
        site: the one that has taken the most steps of late.
        sites: how many its recent rounds have had. A lone site plans for two.
        knows_upward: whether the divergence between sites has been measured.
    """

    def __init__(self, run: SitesRun) -> None:
        self._run, steps = run, Counter[str]()
        self._recent = [p for p in run.points if any(row.steps for row in p.sites.values())]
        self._recent = self._recent[-_RECENT_POINTS:]
        if not self._recent:
            raise ValueError(f"no site of {run.name} has published a round: state the figures")
        for point in self._recent:
            steps.update({site: row.steps for site, row in point.sites.items()})
        ((self.site, _),) = steps.most_common(1)
        self._rows = [p.sites[self.site] for p in self._recent if self.site in p.sites]
        self.sites = max(statistics.median_high(row.sites for row in self._rows), 2)
        self._about = run.about[self.site]
        self._measured = [row.divergence for row in run.rows(self.site) if row.divergence]
        self.knows_upward = any(each.levels[-1] is not None for each in self._measured)

    def workload(self) -> dict[str, Any]:
        """Return those of ``Workload``'s arguments that the run shows."""
        about, rows = self._about, [row for row in self._rows if row.steps]
        with reading(self._run.name):
            figures = {name: about[name] for name in from_log.TRAITS if name in about}
            figures["step_seconds"] = statistics.median(
                (row.seconds.get("compute", 0) + row.seconds.get("data", 0)) / row.steps
                for row in rows
            )
            figures["parameters"] = about["values"]
            figures["bytes_each"] = about["model_bytes"] / max(about["values"], 1)
            estimate = GradientEstimate()
            for each in self._measured:
                if each.levels[-1] is not None or not self.knows_upward:
                    estimate.add([level or 0.0 for level in each.levels], each.noise)
            if estimate.count:
                network = self._network([UNTIMED] * len(about["levels"]))
                whole = Hierarchy(network.levels([1] * len(network.tiers)), network.workers)
                noise, divergence = estimate.figures(whole, about["weights"] * self.sites)
                figures |= {"noise": noise, "divergence": divergence}
        return figures

    def network(self, bandwidths: Sequence[float] | None) -> Network:
        """With the speeds that its rounds show, or with these. The last is that to the store."""
        with reading(self._run.name):
            levels = self._hierarchy().levels
            if bandwidths is not None and len(bandwidths) != len(levels):
                name = self._run.name
                raise ValueError(f"give a bandwidth for each level of {name}, so {len(levels)}")
            network = self._network(bandwidths or [UNTIMED] * len(levels))
            model = Model(self._about["values"], self._about["model_bytes"])
            for at in range(len(levels)) if bandwidths is None else ():
                if seconds := self._round_seconds(at):
                    network = network.matching(model, levels[: at + 1], seconds)
        return network

    def for_all_sites(self, network: Network, levels: Sequence[Level]) -> list[Level]:
        """Put levels that are written for one site on the tiers of all."""
        *inner, last = levels
        if len(levels) == len(network.tiers) - 1:  # HSGD adds a level that holds the whole site.
            inner.append(Level(Hierarchy([last], 1).everyone.interval))
        if len(inner) + 1 != len(network.tiers):
            raise ValueError(f"got {len(levels)} levels, where a site has {len(network.tiers)}")
        tiers = zip(inner, network.tiers, strict=False)
        return [*(replace(a, groups=b.groups, group_size=None) for a, b in tiers), last]

    def for_one_site(self, levels: Sequence[Level]) -> list[Level]:
        """Write planned levels as a site's script gives them."""
        inside = self._inside([UNTIMED] * len(levels))
        return list(levels) if inside is None else across.own_levels(inside, levels)

    def _hierarchy(self) -> Hierarchy:
        return from_log.hierarchy_from(self._about["levels"], self._run.name)

    def _inside(self, bandwidths: Sequence[float]) -> Network | None:
        """A site of one worker may have no level of its own."""
        pairs = zip(self._hierarchy().groups[:-1], bandwidths, strict=False)
        tiers = [Tier([group.workers for group in groups], speed) for groups, speed in pairs]
        return Network(tiers) if tiers else None

    def _network(self, bandwidths: Sequence[float]) -> Network:
        inside = self._inside(bandwidths) or Network.regular([1], [UNTIMED])
        tiers = across.through_store(inside, self.sites, bandwidths[-1], 0.0).tiers
        return Network(tiers[-len(bandwidths) :], default_coding(self._about.get("device", "cpu")))

    def _round_seconds(self, at: int) -> float | None:
        hierarchy = self._hierarchy()
        if at == len(hierarchy.levels) - 1:
            if not (timed := [*filter(None, map(link_seconds, self._recent))]):
                raise ValueError(f"no round of {self._run.name} was timed: state the bandwidths")
            return statistics.median(timed) * hierarchy.levels[at].fragments
        if self.site in self._run.logs:
            return from_log.round_seconds(self._run.logs[self.site], hierarchy, at)
        return self._about["round_seconds"].get(str(at), 0.0) * hierarchy.levels[at].fragments
