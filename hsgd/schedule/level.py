"""One tier of averaging, and the one list of its options."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import TYPE_CHECKING, Any, Literal

from hsgd.errors import brief, require_int, require_positive
from hsgd.schedule.recipes import Aggregate, Codec, FlatSpectrum

if TYPE_CHECKING:
    from torch import nn, optim

CODEC_NAMES = "bf16", "int8", "int4", "int2", "sign"


@dataclass(frozen=True, kw_only=True)
class Option:
    """What the rest of hsgd must know of one of ``Level``'s options. ``OPTIONS`` lists them all.

    Attributes:
        run_wide: it is part of what a round computes, so all sites of a run must have the same
            value, and the store records it.
        shapes_state: when it is on, the level's state has other tensors. So a state dict that was
            saved with it cannot be loaded without it.
        may_change: which new values ``set_levels`` can take up without building the state anew.
        code: what to call it in a message, if it may be a user's code, which is never stored.
        not_across_sites: why the level that spans sites refuses it, if it does.
    """

    run_wide: bool = False
    shapes_state: bool = False
    may_change: Literal["freely", "while on", "never"] = "never"
    code: str | None = None
    not_across_sites: str | None = None


def _option(**traits: Any) -> dict[str, Option]:
    return {"option": Option(**traits)}


@dataclass(frozen=True)
class Level:
    """One tier of averaging. Levels are listed innermost first.

    In Wang et al., "Demystifying Why Local Aggregation Helps" (AAAI 2022), the inner level's
    period is I and the outer level's is G. A group's children are the groups one level in, or
    workers. The options combine: a round samples, compresses, takes the mean, updates the drift
    terms and takes the outer step.

    Args:
        period: steps between rounds; or one number per group, in the groups' order.
        group_size: group consecutive workers; the last group takes what is left.
        groups: any partition of the workers, or ``"host"`` for one group per machine.
            With neither this nor ``group_size``, all workers form one group.
        participation: the share of the children, drawn for each round, that contribute.
        compress: children send their change in this format, and keep the residual for next time:
            ``"bf16"``, ``"int8"``, ``"int4"``, ``"sign"``, a ``TopK`` or a ``Codec`` of your own.
            Or ``"int2"``, whose error has a mean of zero, and which keeps no residual.
        correct_drift: add control variates to the gradients (MTGC; Fang et al., 2024).
        outer_optimizer: builds a torch optimizer from parameters. It steps the level's anchor, the
            result of its last round, with the gradient (anchor - mean), as in DiLoCo
            (arXiv 2311.08105). ``"flat"`` stands for ``FlatSpectrum()``.
        overlap_steps: train on during a round, and land it this many steps later. On the last
            level, that may be after the next ``fragments`` have begun theirs.
        average_state_every: also average the inner optimizer's moments, in every so many rounds.
        fragments: cut the model into parts that take turns, one every ``period / fragments``
            steps, as in Streaming DiLoCo (arXiv 2501.18512).
        eager: when an overlapped round begins, take the outer step on this child's own change, and
            correct that when it lands (after Kale et al., 2025).
        residual_in_model: leave the residual in the weights, which saves a buffer of their size.
        aggregate: ``"median"`` or ``function(changes, shares)``, in place of every weighted mean
            of this level's children, also that of buffers and that of ``finish()``.
        adaptive_rate: lengthen the result as far as the children's changes are independent.
        mean_residual: under ``"int2"``, whoever compresses the children's mean again keeps a
            residual of it, as under the other codecs.
        scale_inner: the inner optimizer is tuned for DDP. During its step, give it the rate, weight
            decay and betas that suit one child's share of the batch. On the last level only.

    >>> Level(5, group_size=2), Level(50, compress="int4", overlap_steps=10)
    (Level(5, group_size=2), Level(50, compress='int4', overlap_steps=10))
    """

    period: int | Sequence[int]
    _: KW_ONLY
    group_size: int | None = None
    groups: Sequence[Sequence[int]] | Literal["host"] | None = None
    participation: float = field(default=1.0, metadata=_option(run_wide=True, may_change="freely"))
    compress: Literal["bf16", "int8", "int4", "int2", "sign"] | Codec | None = field(
        default=None,
        metadata=_option(
            run_wide=True, shapes_state=True, may_change="while on", code="a user's codec"
        ),
    )
    correct_drift: bool = field(default=False, metadata=_option(run_wide=True, shapes_state=True))
    outer_optimizer: Callable[[list[nn.Parameter]], optim.Optimizer] | Literal["flat"] | None = (
        field(
            default=None,
            metadata=_option(run_wide=True, shapes_state=True, code="an outer optimizer's factory"),
        )
    )
    overlap_steps: int = field(default=0, metadata=_option(may_change="while on"))
    average_state_every: int | None = field(
        default=None,
        metadata=_option(
            may_change="freely", not_across_sites="each site keeps its own optimizer's moments"
        ),
    )
    fragments: int = field(default=1, metadata=_option(run_wide=True))
    eager: bool = field(default=False, metadata=_option(shapes_state=True))
    residual_in_model: bool = field(default=False, metadata=_option(shapes_state=True))
    aggregate: Literal["median"] | Aggregate | None = field(
        default=None,
        metadata=_option(run_wide=True, may_change="freely", code="a user's aggregate"),
    )
    adaptive_rate: bool = field(default=False, metadata=_option(run_wide=True, may_change="freely"))
    mean_residual: bool = field(default=False, metadata=_option(run_wide=True, shapes_state=True))
    scale_inner: bool = field(default=False, metadata=_option(run_wide=True, may_change="freely"))

    def __post_init__(self) -> None:
        # Stored as tuples, so that changing the caller's lists cannot change a frozen level.
        period: Any = self.period
        if is_list(period):
            period = tuple(require_int("period", each, 1) for each in period)
        else:
            period = require_int("period", period, 1)
        object.__setattr__(self, "period", period)
        if self.group_size is not None:
            self._keep_int("group_size", 1)
            if self.groups is not None:
                raise ValueError(
                    "give group_size or groups, not both: "
                    f"got {self.group_size} and {brief(self.groups)}"
                )
        if self.groups is not None:
            object.__setattr__(self, "groups", _frozen_groups(self.groups))
        self._check_options()
        for each in [period] if isinstance(period, int) else period:
            self._check_timing(each)

    @property
    def options(self) -> dict[str, Any]:
        """The options that are on. With none, a round is the plain weighted mean."""
        return {name: value for name, value in self._given() if name in OPTIONS}

    @property
    def by_pieces(self) -> bool:
        """Whether the codec, or the rule that combines changes, must see each tensor by itself."""
        codes_pieces = isinstance(self.compress, Codec) or self.compress == "int2"
        return codes_pieces or self.aggregate is not None or self.adaptive_rate

    @property
    def has_residual(self) -> bool:
        """Whether what the codec misses is kept, and sent in later rounds."""
        if isinstance(self.compress, Codec):
            return bool(self.compress.error_feedback)
        return self.compress not in (None, "int2")

    @property
    def rounds_to_zero(self) -> bool:
        """Whether its codec may send a value that has changed as zero."""
        return self.compress not in (None, "bf16", "int2")

    @property
    def has_mean_residual(self) -> bool:
        """The same for the children's mean, where that is compressed again."""
        return self.has_residual or self.mean_residual

    @property
    def sends_changes(self) -> bool:
        """Whether each child holds the anchor, and sends its change rather than its model."""
        return self.compress is not None or self.eager or self.by_pieces

    def __repr__(self) -> str:
        given = ((name, "flat" if each == FlatSpectrum() else each) for name, each in self._given())
        named = [f"{name}={value!r}" for name, value in given if name != "period"]
        return f"Level({', '.join([str(self.period), *named])})"

    def _given(self) -> list[tuple[str, Any]]:
        values = ((each, getattr(self, each.name)) for each in fields(self))
        return [(each.name, value) for each, value in values if value != each.default]

    def _keep_int(self, name: str, minimum: int) -> None:
        object.__setattr__(self, name, require_int(name, getattr(self, name), minimum))

    def _check_options(self) -> None:
        given = 1.0 if self.participation is None else self.participation
        share = require_positive("participation", given)
        if share > 1:
            raise ValueError(f"participation is a share of the children, at most 1: got {share}")
        object.__setattr__(self, "participation", share)
        if not isinstance(self.compress, Codec | None) and self.compress not in CODEC_NAMES:
            kind = ValueError if isinstance(self.compress, str) else TypeError
            raise kind(
                'compress must be "bf16", "int8", "int4", "int2", "sign" or an instance of '
                f"hsgd.Codec, got {self.compress!r}"
            )
        if self.aggregate not in (None, "median") and not callable(self.aggregate):
            kind = ValueError if isinstance(self.aggregate, str) else TypeError
            raise kind(f'aggregate must be "median" or a function, got {self.aggregate!r}')
        for name in (option.name for option in fields(self) if option.default is False):
            if not isinstance(getattr(self, name), bool):
                raise TypeError(f"{name} must be True or False, got {getattr(self, name)!r}")
        if self.eager and not (self.overlap_steps and self.outer_optimizer):
            raise ValueError(
                "eager needs overlap_steps and an outer_optimizer, whose step it takes"
            )
        if self.residual_in_model and not self.has_residual:
            raise ValueError('residual_in_model needs compress with error feedback, unlike "int2"')
        if self.mean_residual and self.compress != "int2":
            raise ValueError('mean_residual is for compress="int2": other codecs always have one')
        if self.outer_optimizer == "flat":
            object.__setattr__(self, "outer_optimizer", FlatSpectrum())
        if self.outer_optimizer is not None and not callable(self.outer_optimizer):
            raise TypeError(
                'outer_optimizer must be a function from parameters to an optimizer, or "flat": as '
                f"lambda p: torch.optim.SGD(p, lr=0.7); got {type(self.outer_optimizer).__name__}"
            )
        self._keep_int("overlap_steps", 0)
        self._keep_int("fragments", 1)
        if self.average_state_every is not None:
            self._keep_int("average_state_every", 1)

    def _check_timing(self, period: int) -> None:
        if period % self.fragments:
            raise ValueError(f"fragments={self.fragments} must divide the period {period}")
        if self.overlap_steps >= period:
            raise ValueError(
                f"overlap_steps={self.overlap_steps} must be less than the period {period}: "
                "a fragment's round must land before its next begins"
            )


OPTIONS: dict[str, Option] = {
    each.name: each.metadata["option"] for each in fields(Level) if each.metadata
}


def checked_levels(levels: Any) -> tuple[Level, ...]:
    """Return a user's list of levels as a tuple, or say what is wrong with it."""
    listed = tuple(levels) if is_list(levels) else None
    if listed is None or not all(isinstance(level, Level) for level in listed):
        raise TypeError(
            f'levels must be a list of Level, innermost first, or "auto"; got {brief(levels)}'
        )
    if not listed:
        raise ValueError("levels must hold at least one Level, got []")
    return listed


def is_list(value: object) -> bool:
    """Whether a user's value can stand for a list. Text and dicts cannot."""
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)


def _frozen_groups(groups: Any) -> str | tuple[tuple[int, ...], ...]:
    expected = f'groups must be "host" or a list of lists of workers, got {brief(groups)}'
    if isinstance(groups, str):
        if groups != "host":
            raise ValueError(expected)
        return groups
    listed = list(groups) if is_list(groups) else None
    if listed is None or not all(is_list(group) for group in listed):
        raise TypeError(expected)
    frozen = tuple(tuple(require_int("a worker", each, 0) for each in group) for group in listed)
    if not frozen or not all(frozen):
        raise ValueError(f"groups must not be empty, got {brief(groups)}")
    return frozen
