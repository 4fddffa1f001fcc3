"""The eigenvalue method itself, on stacks B of shape (n, measurements, na, ng). Air comes first.

`rank` is the number of M's rows that the analyser sees: 3 for a bare linear one, else 4.
"""

import numpy as np

from malus.calibration.references import RETARDANCE, TRANSMITTANCE, Floats, Model


def quotients(B: Floats, rank: int) -> tuple[Floats, Floats]:
    """Each B0^-1 B as 4x4, on the rows that span W's row space; and those rows."""
    span = np.linalg.svd(B.reshape(len(B), -1, B.shape[-1]), full_matrices=False)[2][:, :4]
    reduced = B @ span.mT[:, None]
    u, s, vt = np.linalg.svd(reduced[:, 0], full_matrices=False)
    s = np.maximum(s, 1e-9 * s[:, :1])
    air_inverse = vt[:, :rank].mT / s[:, None, :rank] @ u[..., :rank].mT
    return air_inverse[:, None] @ reduced, span


def eigenvalues(B: Floats, rank: int) -> Floats:
    """Those of each reference's M, largest first: (n, references, rank)."""
    values = np.linalg.eigvals(quotients(B, rank)[0][:, 1:])
    return np.take_along_axis(values, np.argsort(-np.abs(values)), -1)[..., :rank]


def first_values(model: Model, spectra: Floats) -> Floats:
    """The nominal values, with the transmittances and retardances that eigenvalues give."""
    values, size = model.nominal.copy(), np.median(np.abs(spectra), 0)
    transmittance = np.where(model.is_retarder, np.median(size, 1), size[:, 0] / 2)
    values[:-1, TRANSMITTANCE] = transmittance
    if spectra.shape[-1] == 4:
        trace = np.median(spectra.sum(-1).real, 0)
        folded = np.arccos(np.clip(trace / (2 * transmittance) - 1, -1, 1))
        # Eigenvalues give the cosine only: the nominal value supplies the sign and the order.
        nominal = values[:-1, RETARDANCE]
        turns = 2 * np.pi * np.round(nominal / (2 * np.pi))
        values[:-1, RETARDANCE] = model.is_retarder * (turns + np.copysign(folded, nominal - turns))
    return values


def null_vectors(B: Floats, M: Floats) -> tuple[Floats, Floats, Floats]:
    """A, W, and the ratio of the two smallest eigenvalues, for matrices M (k, rank, 4).

    W is the common null vector of M_k W - M_0 W B_0^-1 B_k.
    """
    C, span = quotients(B, M.shape[1])
    H = np.einsum("kia,jb->kijab", M, np.eye(4)) - np.einsum("ia,nkbj->nkijab", M[0], C)
    H = H.reshape(len(B), -1, 16)
    values, vectors = np.linalg.eigh(H.mT @ H)
    W = vectors[:, :, 0].reshape(-1, 4, 4) @ span
    scale = W[:, :1].mean(-1, keepdims=True)
    W /= np.where(np.abs(scale) > 1e-9, scale, 1)
    ratio = np.abs(values[:, 0]) / np.maximum(values[:, 1], 1e-30)
    return B[:, 0] @ np.linalg.pinv(M[0] @ W), W, ratio
