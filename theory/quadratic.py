"""The exact expected error of H-SGD on noisy quadratics.

A step and a round are both affine in the workers' models, so their mean and covariance follow a
recursion, and every quantity below is a quadratic form of the two.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import block_diag

from hsgd import Hierarchy
from theory.bounds import Setting
from theory.components import averaging_matrix

Array = NDArray[np.float64]


@dataclass(frozen=True)
class Quadratic:
    """Worker j's loss is ½ (w − b_j)ᵀ A_j (w − b_j), and all start from zero."""

    #: A: (workers, dim, dim), symmetric and positive semi-definite.
    hessians: Array
    #: b: (workers, dim).
    optima: Array
    #: σ²: the expected squared norm of the gradient noise, which is isotropic.
    noise: float

    def __post_init__(self) -> None:
        if self.optima.ndim != 2 or self.hessians.shape != (
            *self.optima.shape,
            self.optima.shape[1],
        ):
            raise ValueError(
                f"hessians {self.hessians.shape} do not fit optima {self.optima.shape}"
            )
        symmetric = np.allclose(self.hessians, self.hessians.transpose(0, 2, 1))
        if not symmetric or np.linalg.eigvalsh(self.hessians).min() < -1e-12 or self.noise < 0:
            raise ValueError("hessians must be symmetric, and neither they nor noise negative")

    @classmethod
    def random(cls, workers: int, dim: int, noise: float, spread: float, seed: int) -> Quadratic:
        """Curvatures from 0.1 to 1 in random directions; optima ``spread`` apart around ones."""
        random = np.random.default_rng(seed)
        axes = np.linalg.qr(random.normal(size=(workers, dim, dim)))[0]
        hessians = axes * random.uniform(0.1, 1, (workers, 1, dim)) @ axes.transpose(0, 2, 1)
        return cls(hessians, 1 + spread * random.normal(size=(workers, dim)), noise)


@dataclass(frozen=True)
class Expectations:
    """Entry t is the value after t steps and their rounds; w̄ is the workers' weighted mean."""

    #: E|∇f(w̄)|².
    gradient: Array
    #: E f(w̄) − f*.
    excess_loss: Array
    #: The mean over workers of E|w_j − w̄|².
    drift: Array
    #: The largest expected divergence at any w̄ of the run, by level and group.
    divergence: list[list[float]]
    #: The run, for the bounds.
    setting: Setting

    @property
    def bounded(self) -> float:
        """What the bounds bound: the mean of ``gradient`` over the points that steps start from."""
        return float(self.gradient[:-1].mean())


def expectations(
    problem: Quadratic,
    hierarchy: Hierarchy,
    step_size: float,
    steps: int,
    weights: Sequence[float] | None = None,
) -> Expectations:
    workers, dim = problem.optima.shape
    shares = np.ones(workers) if weights is None else np.asarray(weights, dtype=float)
    if hierarchy.workers != workers or shares.shape != (workers,) or not (shares > 0).all():
        raise ValueError(f"need a hierarchy of {workers} workers, and a positive weight for each")
    shares = shares / shares.sum()
    pulls = np.einsum("jab,jb->ja", problem.hessians, problem.optima)
    curvature = np.tensordot(shares, problem.hessians, 1)
    optimum = np.linalg.lstsq(curvature, shares @ pulls, rcond=None)[0]

    # Second moments of (w_1 − w*, ..., w_n − w*, 1): the constant makes each affine map linear.
    size = workers * dim
    step = block_diag(*(np.eye(dim) - step_size * problem.hessians), 1.0)
    gradients_at_optimum = problem.hessians @ optimum - pulls
    step[:size, size] = -step_size * gradients_at_optimum.ravel()
    noise = np.diag([step_size**2 * problem.noise / dim] * size + [0.0])
    to_mean = block_diag(np.kron(shares, np.eye(dim)), 1.0)
    start = np.append(np.tile(-optimum, workers), 1.0)
    moments = np.outer(start, start)

    of_mean, squares = [], []
    for t in range(steps + 1):
        if t:
            moments = step @ moments @ step.T + noise
            if due := hierarchy.due(t):
                mixing = block_diag(np.kron(averaging_matrix(due, shares), np.eye(dim)), 1.0)
                moments = mixing @ moments @ mixing.T
        of_mean.append(to_mean @ moments @ to_mean.T)
        squares.append(np.repeat(shares, dim) @ moments.diagonal()[:size])

    errors = np.array(of_mean)[:, :dim, :dim]
    excess_loss = np.einsum("ab,tab->t", curvature, errors) / 2
    smoothness = float(np.linalg.eigvalsh(problem.hessians).max())
    gradient_maps = np.concatenate([problem.hessians, gradients_at_optimum[..., None]], axis=2)
    return Expectations(
        np.einsum("ab,tab->t", curvature @ curvature, errors),
        excess_loss,
        np.array(squares) - np.einsum("taa->t", errors),
        _largest_divergence(hierarchy, shares, gradient_maps, np.array(of_mean)),
        Setting(
            smoothness=smoothness,
            noise=problem.noise,
            gap=float(excess_loss[0]),
            step_size=step_size,
            steps=steps,
        ),
    )


def _largest_divergence(
    hierarchy: Hierarchy, shares: Array, gradient_maps: Array, moments: Array
) -> list[list[float]]:
    """``gradient_maps[j]`` takes (w − w*, 1), of second moments ``moments[t]``, to j's gradient."""
    figures, inner = [], gradient_maps
    for groups in hierarchy.groups:
        outer = np.tensordot(averaging_matrix(groups, shares), gradient_maps, 1)
        forms = (inner - outer).transpose(0, 2, 1) @ (inner - outer)
        distances = np.einsum("jab,tab->jt", forms, moments)
        members = [list(group.workers) for group in groups]
        means = [np.average(distances[each], axis=0, weights=shares[each]) for each in members]
        figures.append([max(float(mean.max()), 0.0) for mean in means])
        inner = outer
    return figures
