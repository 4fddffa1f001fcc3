"""Weighted least squares for the references' values, with an A and a W for each patch."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Self

import numpy as np

from malus.calibration.eigen import eigenvalues, first_values, null_vectors
from malus.calibration.references import ANGLE, Floats, Model

GROSS_MISFIT = 0.03
"""A `roughness` that suggests the wrong solution, or the wrong files."""


def jacobian(A: Floats, M: Floats, W: Floats) -> Floats:
    """Of every A M W by the elements of A and then of W: (n, intensities, elements)."""
    (n, na, rank), ng = A.shape, W.shape[-1]
    by_a, by_w = np.zeros((n, len(M), na, ng, na, rank)), np.zeros((n, len(M), na, ng, 4, ng))
    np.einsum("nkijia->nkija", by_a)[...] = (M @ W[:, None]).mT[:, :, None]
    np.einsum("nkijaj->nkija", by_w)[...] = (A[:, None] @ M)[:, :, :, None]
    return np.concatenate([by_a.reshape(n, -1, na * rank), by_w.reshape(n, -1, 4 * ng)], -1)


@dataclass(frozen=True)
class Fit:
    """B (n, measurements, na, ng) against A M W. `weights` are one over the noise of B."""

    model: Model
    B: Floats
    weights: Floats
    values: Floats
    A: Floats
    W: Floats

    @classmethod
    def start(
        cls, model: Model, B: Floats, weights: Floats, rank: int, values: Floats | None = None
    ) -> Self:
        if values is None:
            values = first_values(model, eigenvalues(B, rank))
        A, W, _ = null_vectors(B, model.matrices(values)[:, :rank])
        return cls(model, B, weights, values, A, W)

    @classmethod
    def search(cls, model: Model, B: Floats, weights: Floats, rank: int) -> Self:
        """Refined from the nominal values or, if that fits badly, from other retarder angles."""
        first = cls.start(model, B, weights, rank)
        best = first.robust()
        for index, turn in product(np.flatnonzero(model.is_retarder)[:4], np.radians([8, -8, 14])):
            if best.roughness <= GROSS_MISFIT:
                break
            values = first.values.copy()
            values[index, ANGLE] += turn
            other = cls.start(model, B, weights, rank, values).robust()
            best = other if other.roughness < best.roughness / 2 else best
        return best

    @cached_property
    def M(self) -> Floats:
        return self.model.matrices(self.values)[:, : self.A.shape[-1]]

    @cached_property
    def predicted(self) -> Floats:
        result: Floats = self.A[:, None] @ self.M @ self.W[:, None]
        return result

    @cached_property
    def residual(self) -> Floats:
        """Weighted, (n, intensities)."""
        result: Floats = ((self.B - self.predicted) * self.weights).reshape(len(self.B), -1)
        return result

    @property
    def costs(self) -> Floats:
        result: Floats = np.square(self.residual).sum(1)
        return result

    @property
    def freedom(self) -> int:
        """How many more intensities there are than unknowns."""
        unknowns = self.A.size + self.W.size - len(self.B) + self.model.free.sum()
        return int(self.B.size - unknowns)

    @property
    def roughness(self) -> float:
        """The residual, noise and all, as a share of the mean of air."""
        squares = np.square(self.B - self.predicted).sum() / self.freedom
        return float(np.sqrt(squares) / self.B[:, 0].mean())

    def by_values(self) -> Floats:
        """The derivatives of A M W by the references' values: (n, values, *measurements)."""
        slopes = self.model.derivatives(self.values)[:, :, : self.A.shape[-1]]
        result: Floats = self.A[:, None, None] @ slopes @ self.W[:, None, None]
        return result

    def split(self, changes: Floats, damping: float = 1e-10) -> tuple[Floats, Floats]:
        """For changes (n, c, *measurements) in B: the steps in A and W that follow them best,
        (n, elements, c), and the weighted changes that they leave, (n, intensities, c).
        """
        weights = self.weights.reshape(len(self.B), -1, 1)
        J = jacobian(self.A, self.M, self.W) * weights
        columns = changes.reshape(*changes.shape[:2], -1).mT * weights
        normal = J.mT @ J
        diagonal = np.einsum("nii->ni", normal)
        diagonal += damping * diagonal + np.finfo(float).tiny
        steps = np.linalg.solve(normal, J.mT @ columns)
        return steps, columns - J @ steps

    def refined(self) -> Self:
        """Levenberg-Marquardt, with each patch's own unknowns eliminated."""
        fit, damping = self, 1e-6
        for _ in range(40):
            trial = fit._stepped(damping)
            before, after = fit.costs.sum(), trial.costs.sum()
            if after < before:
                fit, damping = trial, max(damping / 30, 1e-10)
            else:
                damping *= 100
            if abs(before - after) <= before * min(1e-3, 0.3 / fit.freedom) or damping > 1e4:
                break
        return fit

    def robust(self) -> Self:
        """Refined without the patches that stand out, such as those on an aperture's edge."""
        fit = self.refined()
        for _ in range(4):
            keep = fit.costs <= 4 * np.median(fit.costs)
            if keep.all():
                break
            parts = {name: getattr(fit, name)[keep] for name in ("B", "weights", "A", "W")}
            fit = replace(fit, **parts).refined()
        return fit

    def _stepped(self, damping: float) -> Self:
        changes = np.concatenate([self.by_values(), (self.B - self.predicted)[:, None]], 1)
        steps, left = self.split(changes, damping)
        left = left.reshape(-1, left.shape[-1])
        normal = left.T @ left
        system = normal[:-1, :-1] * (1 + damping * np.eye(len(normal) - 1))
        step = np.linalg.lstsq(system, normal[:-1, -1], rcond=1e-12)[0]
        dA, dW = np.split(steps[..., -1] - steps[..., :-1] @ step, [self.A[0].size], axis=1)
        A, W = self.A + dA.reshape(self.A.shape), self.W + dW.reshape(self.W.shape)
        scale = W[:, :1].mean(-1, keepdims=True)
        return replace(self, values=self.model.moved(self.values, step), A=A * scale, W=W / scale)
