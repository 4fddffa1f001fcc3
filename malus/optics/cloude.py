"""Cloude's coherency matrix H, whose eigenvalues are all positive for a physical Mueller matrix."""

from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np

from malus.kernels.maths import log2, maximum, minimum
from malus.kernels.values import Matrix, sqrt, where

_PAULI = np.array([[[1, 0], [0, 1]], [[1, 0], [0, -1]], [[0, 1], [1, 0]], [[0, -1j], [1j, 0]]])
_BASIS = np.array([[np.kron(a, b.conj()) for b in _PAULI] for a in _PAULI])
_REAL, _IMAGINARY = _BASIS.real.astype(object), _BASIS.imag.astype(object)
_SWEEPS = 5


@dataclass(frozen=True)
class Complex:
    re: Any
    im: Any = 0.0

    def __add__(self, other: "Complex") -> "Complex":
        return Complex(self.re + other.re, self.im + other.im)

    def __sub__(self, other: "Complex") -> "Complex":
        return Complex(self.re - other.re, self.im - other.im)

    def __mul__(self, other: Any) -> "Complex":
        if not isinstance(other, Complex):
            return Complex(self.re * other, self.im * other)
        re = self.re * other.re - self.im * other.im
        return Complex(re, self.re * other.im + self.im * other.re)

    def conjugate(self) -> "Complex":
        return Complex(self.re, -self.im)

    def squared_modulus(self) -> Any:
        return self.re * self.re + self.im * self.im


_complex = np.frompyfunc(Complex, 2, 1)


def coherency(m: Matrix) -> Matrix:
    """H = sum of m[i, j] kron(pauli[i], conj(pauli[j])) / 4. Its trace is m[0, 0]."""
    quarter = 0.25 * m
    h: Matrix = _complex(np.tensordot(quarter, _REAL), np.tensordot(quarter, _IMAGINARY))
    return h


def mueller(h: Matrix) -> Matrix:
    """The inverse of `coherency`."""
    re, im = np.frompyfunc(lambda z: (z.re, z.im), 1, 2)(h)
    m: Matrix = np.tensordot(_REAL, re) + np.tensordot(_IMAGINARY, im)
    return m


def is_admissible(h: Matrix, tolerance: Any) -> Any:
    """No eigenvalue lies below -tolerance if every pivot of H + tolerance I is positive."""
    positive: Any = True
    while len(h):
        pivot = h[0, 0].re + tolerance
        positive = positive & (pivot > 0)
        h = h[1:, 1:] - np.outer(h[0, 1:].conj() * (1.0 / pivot), h[0, 1:])
    return positive


def eigen(h: Matrix) -> tuple[list[Any], Matrix]:
    """Eigenvalues, in no order, and eigenvectors as columns, by Jacobi rotations."""
    h, values = h.copy(), [z.re for z in h.diagonal()]
    vectors: Any = _complex(np.eye(4, dtype=object), 0.0)
    for p, q in list(combinations(range(4), 2)) * _SWEEPS:
        gap, size = 0.5 * (values[q] - values[p]), h[p, q].squared_modulus()
        slope = where(gap < 0, -1.0, 1.0) / (abs(gap) + sqrt(gap * gap + size) + 1e-18)
        shift = slope * size
        cos = 1.0 / sqrt(1.0 + slope * shift)
        sin = h[p, q] * (slope * cos)
        values[p], values[q] = values[p] - shift, values[q] + shift
        for matrix in (h, vectors):
            left, right = matrix[:, p].copy(), matrix[:, q].copy()
            matrix[:, p], matrix[:, q] = (
                left * cos - right * sin.conjugate(),
                left * sin + right * cos,
            )
        h[p], h[q] = h[:, p].conj(), h[:, q].conj()
        h[p, q] = h[q, p] = Complex(0.0)
    return values, vectors


def descending(values: list[Any]) -> list[Any]:
    values = list(values)
    for i, j in ((0, 1), (2, 3), (0, 2), (1, 3), (1, 2)):
        values[i], values[j] = maximum(values[i], values[j]), minimum(values[j], values[i])
    return values


def entropy(values: list[Any]) -> Any:
    """-sum p log4 p, over the positive eigenvalues scaled to a sum of 1."""
    positive = np.array([maximum(value, 0.0) for value in values])
    return -0.5 * sum(p * log2(p) for p in positive * (1.0 / positive.sum()))


def filtered(m: Matrix, values: list[Any], vectors: Matrix) -> Matrix:
    """An admissible matrix: m without its components of negative weight, normalised again."""
    negative = np.array([minimum(value, 0.0) for value in values])
    rest = m - mueller((vectors * negative) @ vectors.conj().T)
    result: Matrix = rest * (1.0 / rest[0, 0])
    return result
