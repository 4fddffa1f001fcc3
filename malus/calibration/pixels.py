"""A and W at every pixel, once the references are known. Pixels lie along the last axis.

A pixel's instrument is a typical one between two matrices: A = P A0 and W = W0 Q. So P^-1 B Q^-1
is what the typical instrument would have measured, and one pseudo-inverse gives every pixel its
Newton step, however far A and W vary over the field.
"""

from typing import NamedTuple

import numpy as np

from malus.calibration.eigen import null_vectors
from malus.calibration.joint import Fit, jacobian
from malus.calibration.references import Floats
from malus.optics.inversion import invert_planes

MAX_STEPS = 8


class Solution(NamedTuple):
    """For intensities scaled so that air averages 1."""

    A: Floats
    W: Floats
    scatter: Floats
    """The mean squared residual that the typical instrument sees. The noise of A and W follows it.

    NaN where the steps didn't settle.
    """

    @property
    def states(self) -> tuple[Floats, Floats]:
        """The elements of A and W as one vector, without the pixel's gain; and that gain."""
        gain, n = self.A[:, 0].mean(0), len(self.scatter)
        return np.concatenate([self.A.reshape(-1, n) / gain, self.W.reshape(-1, n)]), gain


def _times(left: Floats, right: Floats) -> Floats:
    result: Floats = np.einsum("...ian,...ajn->...ijn", left, right)
    return result


class Solver:
    """Weighted least squares, with the weights of the fit's most typical patch."""

    def __init__(self, fit: Fit) -> None:
        level = fit.A[:, :, :1].mean(1, keepdims=True)
        states = np.hstack([(fit.A / level).reshape(len(level), -1), fit.W.reshape(len(level), -1)])
        typical = int(np.argmin(np.square(states - np.median(states, 0)).sum(1)))
        A, W, self.M = fit.A[typical] / fit.predicted[typical, 0].mean(), fit.W[typical], fit.M
        weights = fit.weights[typical].ravel() / fit.weights[typical].mean()
        J = jacobian(A[None], self.M, W[None])[0]
        step = np.linalg.pinv(J * weights[:, None], rcond=1e-7) * weights
        self.leftover = np.eye(len(J)) - J @ step
        """Takes the noise of the intensities to the residual."""
        self.weakest_row = float((A @ self.M[0] @ W).mean(1).min())
        """The mean of air in the analyser state that passes least."""
        self.freedom = len(J) - (J.shape[1] - 1)
        self._A, self._W = A.astype(np.float32), W.astype(np.float32)
        self._A_inverse = np.linalg.pinv(A).astype(np.float32)
        self._W_inverse = np.linalg.pinv(W).astype(np.float32)
        self._B = (A @ self.M @ W).astype(np.float32).reshape(-1, 1)
        self._step, self._J = step.astype(np.float32), J.astype(np.float32)

    def solve(self, B: Floats) -> Solution:
        """From float32 intensities (measurements, na, ng, n), scaled so that air averages 1."""
        with np.errstate(all="ignore"):
            dA, dW = self._parts(self._step @ (B.reshape(len(self._B), -1) - self._B))
            A, W, scatter = self._settle(B, self._A[..., None] + dA, self._W[..., None] + dW)
            if len(far := np.flatnonzero(np.isnan(scatter))):
                found = null_vectors(np.moveaxis(B[..., far], -1, 0).astype(float), self.M)[:2]
                start = (np.moveaxis(m, 0, -1).astype(np.float32, order="C") for m in found)
                rest = self._settle(B.take(far, -1), next(start), next(start))
                A[..., far], W[..., far], scatter[far] = rest
            scale = W[0].mean(0)
            return Solution(A * scale, W / scale, scatter)

    def predict(self, solution: Solution) -> Floats:
        lit = self.M.astype(np.float32) @ solution.W.reshape(4, -1)
        with np.errstate(all="ignore"):
            return _times(solution.A, lit.reshape(*lit.shape[:2], *solution.W.shape[1:]))

    def _parts(self, step: Floats) -> tuple[Floats, Floats]:
        dA, dW = step[: self._A.size], step[self._A.size :]
        return dA.reshape(*self._A.shape, -1), dW.reshape(*self._W.shape, -1)

    def _settle(self, B: Floats, A: Floats, W: Floats, steps: int = MAX_STEPS) -> Solution:
        P, P_inverse = _factor(A, self._A, self._A_inverse)
        Q, Q_inverse = _factor(W.swapaxes(0, 1), self._W.T, self._W_inverse.T)
        error = _times(_times(P_inverse, B), Q_inverse.swapaxes(0, 1)).reshape(len(self._B), -1)
        error -= self._B
        step = self._step @ error
        error -= self._J @ step
        (dA, dW), scatter = self._parts(step), np.einsum("in,in->n", error, error) / self.freedom
        A, W = A + _times(P, dA), W + _times(dW, Q.swapaxes(0, 1))
        # The error left is about the square of the step: it must be well under the noise.
        moved = np.einsum("in,in->n", step, step)
        late = np.flatnonzero(~(moved < np.clip(0.1 * np.sqrt(scatter), 1e-7, 1e-2)))
        if len(late) and steps > 1:
            rest = self._settle(B.take(late, -1), A.take(late, -1), W.take(late, -1), steps - 1)
            A[..., late], W[..., late], scatter[late] = rest
        else:
            scatter[late] = np.nan
        return Solution(A, W, scatter)


def _factor(A: Floats, typical: Floats, inverse: Floats) -> tuple[Floats, Floats]:
    """P = I + (A - A0) A0^+, for which A = P A0, and its inverse by Woodbury's identity."""
    change, eye = A - typical[..., None], np.eye(len(A), dtype=np.float32)[..., None]
    core = invert_planes((inverse @ A.reshape(len(A), -1)).reshape(len(inverse), *A.shape[1:]))
    return eye + inverse.T @ change, eye - inverse.T @ _times(change, core)
