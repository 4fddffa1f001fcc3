"""SOAP (Vyas et al., 2024): Adam in the eigenbasis of each layer's gradient covariances."""

from typing import Any

import torch
from torch import Tensor

_MEAN_DECAY, _SQUARE_DECAY, _COVARIANCE_DECAY = 0.95, 0.99, 0.99
_REFRESH_STEPS, _WEIGHT_DECAY = 40, 0.05


class Soap:
    """Each weight counts as a matrix of outputs by inputs. `state` is all that a resume needs."""

    def __init__(self, parameters: list[Tensor]) -> None:
        self._parameters = parameters
        self.state: list[dict[str, Any]] = [{} for _ in parameters]

    def step(self, number: int, rate: float) -> None:
        """Follow the parameters' gradients and clear them. `number` counts from 1."""
        for tracked, state in zip(self._parameters, self.state, strict=True):
            parameter = tracked.detach()
            gradient, tracked.grad = tracked.grad.reshape(len(parameter), -1), None
            if not state:
                state["mean"], state["square"] = (torch.zeros_like(gradient) for _ in range(2))
                state["covariances"] = [gradient.new_zeros(n, n) for n in gradient.shape]
                state["bases"] = [torch.eye(n, device=gradient.device) for n in gradient.shape]
            left, right = state["bases"]
            state["mean"].lerp_(gradient, 1 - _MEAN_DECAY)
            state["square"].lerp_((left.T @ gradient @ right).square(), 1 - _SQUARE_DECAY)
            spread = (state["square"] / (1 - _SQUARE_DECAY**number)).sqrt() + 1e-12
            change = left @ (left.T @ state["mean"] @ right / spread) @ right.T
            parameter *= 1 - rate * _WEIGHT_DECAY
            parameter -= rate / (1 - _MEAN_DECAY**number) * change.view(parameter.shape)
            for covariance, side in zip(state["covariances"], (gradient, gradient.T), strict=True):
                covariance.addmm_(side, side.T, beta=_COVARIANCE_DECAY)
            if number % _REFRESH_STEPS == 10:
                _refresh(state)


def _refresh(state: dict[str, Any]) -> None:
    """New bases, with the mean squares carried over as if their entries were independent."""
    bases = [torch.linalg.eigh(c.double())[1].float() for c in state["covariances"]]
    left, right = ((new.T @ old).square() for new, old in zip(bases, state["bases"], strict=True))
    state["bases"], state["square"] = bases, left @ state["square"] @ right.T
