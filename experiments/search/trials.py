"""What one run of the search is made of.

Runs of one ``Setting`` take their steps together. Those whose ``Rule`` differs only in its floats
also take their rounds together.
"""

from __future__ import annotations

from dataclasses import astuple, dataclass, field, fields
from typing import Literal

from experiments.common.long_tasks import STEPS


@dataclass(frozen=True)
class Setting:
    task: str
    sites: int = 2
    per_site: int = 1
    steps: int = STEPS
    #: The language model's sequences in a step, over all workers.
    batch: int | None = None
    muon: bool = False
    #: Whether the workers share their gradients at every step, as under DDP.
    synchronous: bool = False

    @property
    def workers(self) -> int:
        return self.sites * self.per_site


@dataclass(frozen=True)
class Rule:
    kind: Literal["outer step", "SparseLoCo", "LACCO"] = "outer step"
    period: int = 1
    overlap: int = 0
    fragments: int = 1
    #: Of the workers inside a site.
    inner_period: int = 1
    #: Periods are a quarter as long during these first and last steps.
    short_at_first: int = 0
    short_at_last: int = 0
    #: The codes of a site's change and of the combined one. See ``codes.CODES``.
    up: str = "exact"
    down: str = "exact"
    #: Where the spectrum is flattened: of each "part", of their "mean" before it is coded, of the
    #: "result" after that, of the "step" with its momentum, and of a site's own "guess".
    flatten: tuple[str, ...] = ()
    #: Whether embeddings and the first and last layers are flattened too.
    all_matrices: bool = False
    #: Whether the parts' covariance whitens their mean before it is flattened, as in Shampoo.
    whitens: bool = False
    #: PowerSGD's rank, and how many of 4,096 values SparseLoCo sends.
    rank: int = 0
    top: int = 0

    #: The inner rate, weight decay, 1 - β₁ and 1 - β₂, each over the user's.
    inner_rate: float = 1.0
    decay: float = 1.0
    forgetting_1: float = 1.0
    forgetting_2: float = 1.0
    outer_rate: float = 1.0
    momentum: float = 0.0
    #: The outer rate of the tensors that are not flattened, over that of the others.
    other_rate: float = 1.0
    #: By how much the outer rate rises from the run's start to its end, over its mean.
    rising: float = 0.0
    #: The outer step grows by this share where the change agrees with the momentum in sign, and
    #: shrinks by it elsewhere (after Liang et al., 2024).
    caution: float = 0.0
    #: The power of AdaScale's gain, and how far a flattened matrix keeps its norm, from 0 to 1.
    adaptive: float = 0.0
    keep_norm: float = 0.0
    #: Until a round lands, a site goes on from the anchor plus these shares of its own change, of
    #: the outer step on that change, and of the outer step on the momentum.
    stay: float = 1.0
    own_step: float = 0.0
    momentum_step: float = 0.0
    #: The share of the momentum that is paid out along the local steps, as in FedCM.
    paid_out: float = 0.0
    #: What SparseLoCo keeps of its error from one round to the next.
    error_decay: float = 0.95

    @property
    def structure(self) -> tuple[object, ...]:
        return tuple(value for value in astuple(self) if not isinstance(value, float))


@dataclass(frozen=True)
class Trial:
    setting: Setting
    lr: float
    rule: Rule = field(default_factory=Rule)
    seed: int = 0

    @property
    def key(self) -> str:
        """It leaves out what is at its default, so that kept results outlive a new field."""
        return f"{changed(self.setting)} {changed(self.rule)} {self.lr:g} {self.seed}"


def changed(record: Setting | Rule) -> dict[str, object]:
    """The fields that are not at their defaults."""
    values = ((each, getattr(record, each.name)) for each in fields(record))
    return {each.name: value for each, value in values if value != each.default}
